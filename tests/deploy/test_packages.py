"""The deb and the rpm on a new Debian, by the commands of docs/installing.md."""

import json
import re
import shutil
import subprocess

import pytest

from demo.cluster import wait_for
from tests.deploy.machine import SLURM, Machine, bootstrap
from tests.support import JOB, ROOT, policy_text
from tests.telemetry.card import Card

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]
LEFT = "find /etc /usr /run /var/lib -xdev -iname '*gitm*' -prune -not -path '/run/systemd/*' | sort"
# After `go` appears, it starts programs and a Python that load gitm's files anew.
WAITING = """#!/bin/sh
echo "$GITM_LOADS" > preload; touch waiting
until [ -e go ]; do sleep 0.1; done
test -r "$CUDA_INJECTION64_PATH" && test -r "$GITM_RUN_BOOTSTRAP/sitecustomize.py" && srun python3.11 -c 'print("done")'
"""


def documented(heading):
    return re.search(rf"^### {heading}\n.*?^```\n(.*?)^```", (ROOT / "docs/installing.md").read_text(), re.M | re.S)[1]


@pytest.fixture(scope="module")
def booted(need, source, tmp_path_factory):
    need(debootstrap="debootstrap", systemd_nspawn="systemd-container", rpmbuild="rpm")
    subprocess.run(["make", "deb", "rpm"], cwd=source, check=True)
    (source / "dist").rename(source / "old")
    project = source / "pyproject.toml"
    project.write_text(re.sub(r'(?m)^version = ".*"', 'version = "99.0"', project.read_text()))
    subprocess.run(["make", "deb", "rpm"], cwd=source, check=True)
    root = tmp_path_factory.mktemp("machine") / "root"
    try:
        bootstrap(root, next((source / "old").glob("*.deb")))
        shutil.copytree(source / "old", root / "root", dirs_exist_ok=True)
        shutil.copytree(source / "dist", root / "root/new")
        shutil.copy(JOB, root / "home/user")
        (root / "home/user/policy.yaml").write_text(policy_text())
        (root / "home/user/waiting.sh").write_text(WAITING)
        with Machine(root) as machine:
            yield machine
    finally:
        shutil.rmtree(root)


class Deb:
    install, remove, verify = documented("Install"), "apt-get remove gitm", "dpkg --verify gitm"
    upgrade, more_zsh = "cd new; " + install, ""


class Rpm:
    """Debian's rpm has no record of what is installed, so the dependencies cannot be checked."""

    install = "apt-get install python3.11; rpm --install --nodeps gitm-*.rpm"
    upgrade, remove, verify = "rpm --upgrade --nodeps new/*.rpm", "rpm --erase gitm", "rpm --verify --nodeps gitm"
    more_zsh = "/usr/share/zsh/site-functions"  # where an rpm distribution's zsh looks, and Debian's does not


@pytest.fixture
def machine(booted):
    assert booted.run(LEFT) == ""
    yield booted
    state = booted.state()
    booted.run("scancel --user user; rm -f /home/user/{go,waiting}")
    (booted.root / "etc/slurm/slurm.conf").write_text(SLURM)
    booted.run("scontrol reconfigure; dpkg --purge gitm; rpm --erase gitm || true")
    booted.run("rm -rf /{etc,usr/lib,var/lib,run}/gitm /etc/systemd/system/gitmd.service.d; systemctl daemon-reload")
    assert "drain" not in state


def start(machine, package):
    assert "gitm: " not in machine.run(package.install)
    machine.run(documented("Start"))


def runs(machine, user="user"):
    return json.loads(machine.run("gitm ledger runs --json", user))


def submit(machine):
    job = machine.run("sbatch --parsable --gitm=on --output=log waiting.sh", "user")
    wait_for((machine.root / "home/user/waiting").exists, "the job's start")
    return job


def finish(machine):
    machine.run("touch go", "user")
    wait_for(lambda: not machine.run("squeue --noheader"), "the job's end", 60)
    return [line for line in machine.run("cat log", "user").splitlines() if not line.startswith("gitm: ")]


@pytest.mark.parametrize("package", [Deb, Rpm])
def test_it_installs_runs_and_goes_as_documented(machine, package):
    start(machine, package)
    said = machine.run(documented("Try"), "user")
    assert "\nnode\n" in said and "gitm: report" in said and "warning" not in said
    assert re.search(r"ok +optional /usr/lib/gitm/gitm.so", said)
    assert [run["exit_status"] for run in runs(machine)] == [0]
    status = machine.run("cat /proc/$(systemctl show --value -P MainPID gitmd)/status")
    assert re.search(rf"Uid:\s+{machine.run('id -u gitm')}\s.*CapBnd:\s+0+\n.*Seccomp:\s+2", status, re.S)

    assert "how=fast" in machine.run("srun -t 60 --gitm-policy=policy.yaml python3.11 job.py", "user")
    assert "warning" not in machine.run("srun --gitm-policy=tolerant true", "user")
    acl = "import os, sys; os.getxattr(os.environ['GITM_SPOOL'], 'system.posix_acl_access'); open(sys.argv[1], 'x')"
    machine.run(f"""export ACL="{acl}"; srun --gitm=on sh -c 'python3.11 -c "$ACL" $GITM_SPOOL/new'""", "user")

    assert "gitm ledger savings" in machine.run("man --warnings gitm") and "--config" in machine.run("man gitmd")
    assert machine.run("man --warnings gitm gitmd > /dev/null") == ""
    assert machine.run("fish -c 'complete -C \"gitm ledger sav\"'", "user").startswith("savings")
    complete = f"fpath+=({package.more_zsh}); autoload compinit; compinit -D; echo $_comps[gitm]"
    assert machine.run(f"zsh -fc '{complete}'", "user") == "_gitm"
    assert machine.run("systemd-analyze verify gitmd.service") == ""
    machine.run("systemd-analyze security --offline=true --threshold=25 gitmd.service")
    assert machine.run(package.verify) == ""

    wait_for(lambda: machine.state() == "idle", "the last epilog")
    assert "gitm: " not in machine.run(documented("Remove").replace(Deb.remove, package.remove))
    assert machine.run("srun hostname", "user") == "node"
    machine.run("test -s /var/lib/gitm/ledger.db; ! systemctl is-active gitmd")
    if package is Deb:
        machine.run("apt-get purge gitm")
    assert machine.run(LEFT) == ("" if package is Deb else "/var/lib/gitm")


@pytest.mark.parametrize("package", [Deb, Rpm])
def test_an_upgrade_leaves_running_jobs_their_files(machine, package):
    start(machine, package)
    job = submit(machine)
    machine.run("while [ ! -e stop ]; do srun --quiet --gitm=on true || echo FAILED; done > stream 2>&1 &", "user")
    machine.run(package.upgrade)
    machine.run("touch stop", "user")
    assert "gitmd 99.0" in machine.run("gitm doctor", "user")
    assert finish(machine) == ["done"]
    stream = machine.run("cat stream; rm stop", "user")
    assert "gitm: report" in stream and all(line.startswith("gitm: ") for line in stream.splitlines()), stream
    assert {run["exit_status"] for run in runs(machine) if run["job_id"] == job} == {0}
    assert "/releases/99.0-" not in machine.run("cat preload", "user")
    assert "/releases/99.0-" in machine.run("srun --gitm=on printenv CUDA_INJECTION64_PATH", "user")
    assert len(machine.run("ls -d /usr/lib/gitm/current/lib/*/site-packages/gitm-*").split()) == 1
    machine.run("apt-get install --reinstall ./new/*.deb" if package is Deb else f"{package.upgrade} --force")
    assert machine.run("ls /usr/lib/gitm/releases").startswith("99.0-")


@pytest.mark.parametrize("removal", ["apt-get purge gitm", "sed -i /gitm/d /etc/slurm/slurm.conf; apt-get purge gitm"])
def test_a_careless_removal_harms_no_job_and_drains_no_node(machine, removal):
    start(machine, Deb)
    submit(machine)
    said = machine.run(removal)
    assert "may still name files in /usr/lib/gitm" in said and "may still need /var/lib/gitm" in said
    assert finish(machine) == ["done"]
    assert machine.run("srun hostname", "user") == "node"
    machine.run(Deb.install + "systemctl start gitmd")
    assert "gitm: report" in machine.run("srun --gitm=on true", "user")


def test_the_unit_lets_gitmd_reach_devices_slurm_and_postgresql(machine):
    start(machine, Deb)
    card = Card(machine.root / "opt/card")
    machine.run("""
        setpriv --reuid postgres psql -c "create user gitm password 'word'" -c "create database gitm owner gitm"
        (umask 077; head -c 32 /dev/urandom > key; echo localhost:5432:gitm:gitm:word > pgpass)
        install -o gitm -m 600 key pgpass /etc/gitm/
        sed -i '/^ledger_url/d; s/^# ledger_url/ledger_url/; s/db.example.org/localhost/' /etc/gitm/gitmd.yaml
        printf '%s\\n' 'key_file: /etc/gitm/key' 'sync_seconds: 0.2' 'metrics: 127.0.0.1:9464' >> /etc/gitm/gitmd.yaml
        mknod -m 666 /dev/nvidiactl c 1 3
        mkdir /etc/systemd/system/gitmd.service.d
        printf '%s\\n' [Service] Environment=LD_LIBRARY_PATH=/opt/card \
            'ExecStartPre=sh -ec ": <> /dev/nvidiactl; cat /proc/1/cmdline /proc/vmstat > /dev/null"' \
            > /etc/systemd/system/gitmd.service.d/card.conf
        systemctl daemon-reload; systemctl restart gitmd; systemctl reload gitmd; rm /dev/nvidiactl""")
    shutil.rmtree(card.folder)
    assert machine.run("systemctl show --value -P DevicePolicy -P DeviceAllow gitmd") == "auto"
    assert "with 1 GPUs" in machine.run("journalctl -u gitmd")
    machine.run("srun -t 7 --gitm=on sleep 2", "user")
    shared = "cd /; setpriv --reuid postgres psql -At gitm -c 'select count(*) from runs'"
    wait_for(lambda: machine.run(shared, status=None) == "1", "the run to reach PostgreSQL")
    wait_for(lambda: '"time_limit_s": 420' in json.dumps(runs(machine)), "Slurm's facts")
    assert "gitm_runs_total" in machine.run(
        "exec 3<>/dev/tcp/127.0.0.1/9464; printf 'GET / HTTP/1.0\\n\\n' >&3; cat <&3"
    )
