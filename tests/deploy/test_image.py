"""The image, read back from its archive and started by a container runtime."""

import json
import secrets
import subprocess
import tomllib

import pytest

from demo.cluster import wait_for
from tests.support import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSION = PROJECT["version"]


@pytest.fixture(scope="module")
def bundle(need, source):
    need(mmdebstrap="mmdebstrap", umoci="umoci", skopeo="skopeo", runc="runc", syft="conda-forge's syft")
    subprocess.run(["make", "image"], cwd=source, check=True)
    archive = f"oci-archive:dist/gitm-{VERSION}.oci.tar:gitm:{VERSION}"
    subprocess.run(["skopeo", "copy", archive, "oci:copy:it"], cwd=source, check=True)
    subprocess.run(["umoci", "unpack", "--image", "copy:it", "bundle"], cwd=source, check=True)
    return source / "bundle"


def test_it_is_sealed_and_holds_what_pods_are_given(bundle):
    root = bundle / "rootfs"
    files = [path for path in root.rglob("*") if not path.is_symlink()]
    tools = {"pip", "ensurepip", "setuptools", "apt-get", "gcc", "cc1", "make", "dpkg-deb"}
    assert [path for path in files if path.name in tools and path.parent.name != "share"] == []
    assert [path for path in files if path.is_file() and path.stat().st_mode & 0o6002] == []
    assert {str(path.relative_to(root)) for path in files if path.stat().st_uid} == {"run/gitm", "var/lib/gitm"}
    [package] = root.glob("opt/gitm/lib/*/site-packages/gitmd")
    assert {path.name for path in (package / "native").iterdir()} >= {"gitm-launch", "libgitm-collector.so"}
    assert (package / "injob/bootstrap/sitecustomize.py").is_file()


def test_the_bill_of_materials_lists_every_package(bundle, source):
    bill = json.loads((source / f"dist/gitm-{VERSION}.cdx.json").read_text())
    listed = {(each["name"].replace("-", "_").lower(), each.get("version")) for each in bill["components"]}
    wheels = {tuple(path.stem.lower().split("-")) for path in bundle.glob("rootfs/opt/gitm/lib/*/*/*.dist-info")}
    status = (bundle / "rootfs/var/lib/dpkg/status").read_text().splitlines()
    debs = {line.split()[1].replace("-", "_") for line in status if line.startswith("Package:")}
    assert bill["bomFormat"] == "CycloneDX" and ("gitm", VERSION) in wheels and "libc6" in debs
    assert wheels <= listed and debs <= {name for name, _ in listed}


def test_gitmd_serves_a_job_from_a_read_only_root(bundle):
    config = json.loads((bundle / "config.json").read_text())
    config["root"]["readonly"], config["process"]["terminal"], config["process"]["capabilities"] = True, False, {}
    config["linux"].pop("resources", None)
    for path in ("/run/gitm", "/var/lib/gitm"):  # root's and open to all, as a pod's emptyDir is
        volume = bundle / path.replace("/", "-")
        volume.mkdir()
        volume.chmod(0o777)
        config["mounts"].append({"destination": path, "type": "bind", "source": str(volume), "options": ["bind"]})
    (bundle / "config.json").write_text(json.dumps(config))
    name, runc, log = f"gitm-test-{secrets.token_hex(4)}", ["runc", "--root", bundle / "state"], bundle / "log"

    def inside(*command):
        return subprocess.check_output([*runc, "exec", name, *command], text=True, stdin=subprocess.DEVNULL)

    with log.open("w") as errors:
        daemon = subprocess.Popen([*runc, "run", "--bundle", bundle, name], stdin=subprocess.DEVNULL, stderr=errors)
    try:
        wait_for(lambda: "listening" in log.read_text() or daemon.poll() is not None, "gitmd", 120)
        assert daemon.poll() is None, log.read_text()
        assert inside("id", "-un") == "gitm\n"
        for command in PROJECT["scripts"]:
            assert inside(command, "--help").startswith(f"Usage: {command} ")
        assert inside("gitm", "run", "--", "printenv", "CUDA_INJECTION64_PATH").startswith("/opt/gitm/")
        assert [run["exit_status"] for run in json.loads(inside("gitm", "ledger", "runs", "--json"))] == [0]
    finally:
        daemon.terminate()
    assert daemon.wait(60) == 0
