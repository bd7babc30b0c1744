"""A new Debian, booted under its own systemd with no network but loopback, running Debian's Slurm."""

import contextlib
import os
import platform
import secrets
import subprocess
from pathlib import Path

from demo.cluster import wait_for

PACKAGES = "slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge iproute2 postgresql rpm man-db zsh fish"
SLURM = """\
ClusterName=clean
SlurmctldHost=node(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
PropagateResourceLimits=NONE
MailProg=/bin/true
NodeName=node NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=ALL Default=YES
"""
# Slurm resolves no IPv4 address on a host whose only one is 127.0.0.1.
ADDRESS = """\
[Unit]
Before=slurmctld.service slurmd.service
[Service]
Type=oneshot
ExecStart=ip address add 127.0.0.2/8 dev lo
[Install]
WantedBy=multi-user.target
"""
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "DEBIAN_FRONTEND": "noninteractive"}


def bootstrap(root: Path, deb: Path) -> None:
    """Fetches the deb's dependencies without installing them."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    options = ["--variant=minbase", "--include=systemd-sysv,dbus"]
    subprocess.run(["unshare", "--mount", "debootstrap", *options, suite, root], check=True)
    os.link(deb, root / "tmp" / deb.name)
    (root / "etc/apt/apt.conf.d/tests").write_text('APT::Get::Assume-Yes "true";\nAPT::Install-Recommends "false";\n')
    (root / "etc/systemd/system/address.service").write_text(ADDRESS)
    script = f"""
        mount -t proc proc /proc
        printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d
        apt-get update; apt-get install {PACKAGES}; apt-get install --download-only /tmp/{deb.name}
        rm /usr/sbin/policy-rc.d
        systemctl enable address.service
        useradd --create-home --shell /bin/bash user
        echo node > /etc/hostname; echo 127.0.0.1 localhost node > /etc/hosts
        echo CgroupPlugin=cgroup/v1 > /etc/slurm/cgroup.conf"""
    subprocess.run(["unshare", "--mount", "chroot", root, "sh", "-ec", script], env=ENVIRONMENT, check=True)
    (root / "etc/slurm/slurm.conf").write_text(SLURM)


class Machine:
    def __init__(self, root: Path) -> None:
        self.root, self._cgroups = root, []

    def __enter__(self):
        command = [
            "systemd-nspawn",
            "--boot",
            "--private-network",
            "--register=no",
            "--link-journal=no",
            "-D",
            self.root,
        ]
        if not os.path.isdir("/run/systemd/system"):  # no systemd here to give it control groups of its own
            name, tops = f"gitm-test-{secrets.token_hex(4)}", Path("/sys/fs/cgroup")
            self._cgroups = [top / name for top in (tops, tops / "systemd", tops / "unified") if top.is_mount()]
            self._cgroups = [group for group in self._cgroups if group.with_name("cgroup.procs").exists()]
            join = "".join(f"mkdir {group}; echo $$ > {group}/cgroup.procs; " for group in self._cgroups)
            command = ["unshare", "--mount", "sh", "-ec", f'{join}exec "$@"', "-", *command, "--keep-unit"]
        self._nspawn = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        try:
            wait_for(self._find_init, "the machine's systemd")
            wait_for(
                lambda: self.run("systemctl is-active multi-user.target", status=None) == "active", "the boot", 120
            )
            wait_for(lambda: self.state() == "idle", "Slurm", 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _find_init(self):
        assert self._nspawn.poll() is None, "systemd-nspawn ended"
        for child in Path(f"/proc/{self._nspawn.pid}/task/{self._nspawn.pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                    self._init = child
                    return True
        return False

    def run(self, script, user="root", status=0):
        """All that it printed."""
        home = "/root" if user == "root" else f"/home/{user}"
        enter = [
            "nsenter",
            "--all",
            "--target",
            self._init,
            "setpriv",
            "--reuid",
            user,
            "--regid",
            user,
            "--init-groups",
        ]
        done = subprocess.run(
            [*enter, "bash", "-ec", f"cd; {script}"],
            env=ENVIRONMENT | {"HOME": home},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert status is None or done.returncode == status, f"{script}\n{done.stdout}"
        return done.stdout.strip()

    def state(self):
        return self.run("sinfo --noheader --format=%T", status=None).replace("planned", "idle")

    def __exit__(self, *_):
        self._nspawn.terminate()
        self._nspawn.wait(180)
        for group in self._cgroups:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)
