"""`gitm doctor` over a real Slurm whose files are then changed, and steps that carry pyxis's variables."""

import shutil
import subprocess

import pytest

from demo.cluster import BUILD


def doctor(user, cluster, plugstack, status, **env):
    """The commands read this copy of the configuration; the cluster keeps its own."""
    conf = (
        (cluster.folder / "slurm.conf").read_text().replace(f"{cluster.folder}/plugstack", f"{user.folder}/plugstack")
    )
    user.write("plugstack.conf", plugstack)
    env["SLURM_CONF"] = str(user.folder / user.write("slurm.conf", conf))
    said = {}
    for check in user.json("doctor", env=env, status=status):
        said[check["name"]] = f"{said.get(check['name'], '')}{check['status']}: {check['detail']}\n"
    return said


def test_doctor_names_each_link_and_what_pyxis_needs(user, cluster, daemon):
    shim, pyxis = f"optional {BUILD}/gitm.so socket={daemon.socket}\n", "optional /absent/spank_pyxis.so\n"
    said = doctor(user, cluster, shim + pyxis, 0, ENROOT_SYSCONF_PATH=str(user.folder))
    assert all(said[name].startswith("ok") for name in ("plugstack", "shim", "prolog", "epilog", "socket", "daemon"))
    assert "list gitm.so after spank_pyxis.so" in said["pyxis"] and f"{daemon.state}/spool " in said["pyxis"]
    (user.folder / "mounts.d").mkdir()
    lines = [line.partition(".fstab: ")[2] for line in said["pyxis"].splitlines()]
    user.write("mounts.d/50-gitm.fstab", "\n".join(lines))
    assert doctor(user, cluster, pyxis + shim, 0, ENROOT_SYSCONF_PATH=str(user.folder))["pyxis"].startswith("ok")


def test_doctor_names_a_shim_of_another_release_and_a_missing_socket(user, cluster):
    source = b"const unsigned plugin_version = 0x110b02;"
    subprocess.run([shutil.which("cc"), "-shared", "-xc", "-", "-o", user.folder / "gitm.so"], input=source, check=True)
    said = doctor(user, cluster, f"optional {user.folder}/gitm.so socket=/absent\n", 1, SLURMD_NODENAME="n1")
    assert said["shim"].startswith("problem: built for Slurm 17.11, and this is ")
    assert said["socket"].startswith("problem: no /absent here")
    assert "add `optional PATH/gitm.so" in doctor(user, cluster, "", 1)["plugstack"]


@pytest.mark.parametrize("name", ["SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_image", "PYXIS_CONTAINER_IMAGE"])
def test_before_pyxis_a_step_gets_no_launcher_and_no_preload(user, name):
    user.policy()
    user.write("show.py", "import os; print(os.environ.get('LD_PRELOAD'))")
    done = user.run("srun", "--gitm-policy=policy.yaml", "python", "show.py", env={name: "image"})
    assert done.stdout == "None\n"
    assert "no trials" in done.stderr and "pyxis needs the site's mounts" in done.stderr
