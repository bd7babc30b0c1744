"""Stands in for a kubelet: runs a container's command and environment as process 1, with its volumes mounted.

The image is this machine's own root. A workload does not see the checkout, so it can use only what gitmd has shared.
"""

import atexit
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import yaml

from demo.cluster import BIN, wait_for
from tests.support import ROOT

MANIFEST = ROOT / "deploy/gitm-operator.yaml"
PYTHON = os.path.realpath(sys.executable)
_ROOM_FOR_MOUNTS = """set -e
mount -t tmpfs run /run; mount -t tmpfs lib /var/lib; mkdir /run/.upper /run/.work
mount -t overlay etc /etc -o lowerdir=/etc,upperdir=/run/.upper,workdir=/run/.work"""


def manifest(kind, name):
    return next(
        each
        for each in yaml.safe_load_all(MANIFEST.read_text())
        if (each["kind"], each["metadata"]["name"]) == (kind, name)
    )


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)


class Container(subprocess.Popen):
    def stop_signal(self, number=signal.SIGTERM):
        """To process 1, from outside its namespace, as a runtime sends it."""
        os.kill(int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text()), number)

    def finish(self, status=0):
        try:
            self.out, self.err = self.communicate(timeout=150)
        finally:
            self.kill()
        assert status is None or self.returncode == status, self.out + self.err
        return self


class Kubelet:
    def __init__(self, folder, config_map):
        """`config_map` gives one's data by its name."""
        self.folder, self._config_map, self.daemon = folder, config_map, None
        folder.mkdir(parents=True, exist_ok=True)

    def host(self, path):
        return self.folder / "host" / str(path).lstrip("/")

    def environment(self, pod, container):
        metadata, variables = pod["metadata"], {}
        fields = {f"metadata.annotations['{key}']": text for key, text in metadata.get("annotations", {}).items()}
        fields |= {"metadata.uid": metadata["uid"], "spec.nodeName": "node-1"}
        for source in container.get("envFrom", ()):
            variables |= self._config_map(source["configMapRef"]["name"])
        for each in container.get("env", ()):
            path = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            variables[each["name"]] = fields.get(path, "") if path else _expand(each.get("value", ""), variables)
        return variables

    def _volume(self, pod, volume):
        folder = self.folder / "pods" / pod["metadata"]["uid"] / volume["name"]
        folder = self.host(volume["hostPath"]["path"]) if "hostPath" in volume else folder
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self._config_map(volume["configMap"]["name"]).items() if "configMap" in volume else ():
            (folder / name).write_text(text)
        return folder

    def start(self, pod, name=None, entry=(), image_env=None, extra=None, root="", **popen):
        """`entry` and `image_env` are the image's; `root` is a folder that holds it. `extra` has more folders to
        mount, by their places."""
        pod["metadata"].setdefault("uid", secrets.token_hex(16))
        container = next(each for each in pod["spec"]["containers"] if name in (None, each["name"]))
        is_gitm, security = container["image"].startswith("gitm:"), container.get("securityContext", {})
        variables = {"PATH": f"{BIN}:/usr/bin" if is_gitm else "/usr/bin:/bin", "HOME": "/nonexistent"}
        variables |= (
            {"HOSTNAME": pod["metadata"].get("name", "")} | (image_env or {}) | self.environment(pod, container)
        )
        volumes, mounts = {each["name"]: each for each in pod["spec"].get("volumes", ())}, []
        for mount in container.get("volumeMounts", ()):
            if mount["mountPath"] == "/tmp":  # the tests' own files are there
                continue
            source = self._volume(pod, volumes[mount["name"]]) / _expand(mount.get("subPathExpr", ""), variables)
            source.mkdir(exist_ok=True)
            mounts.append((source, mount["mountPath"], "ro" if mount.get("readOnly") else "rw"))
        lines = [_ROOM_FOR_MOUNTS]
        for source, place, access in (*mounts, *((source, place, "ro") for place, source in (extra or {}).items())):
            lines.append(f"mkdir -p {root}{place}; mount --bind -o {access} {source} {root}{place}")
        lines += [] if is_gitm else [f"mount -t tmpfs hidden {ROOT}"]

        user = security.get("runAsUser", 0) if not is_gitm else 0  # only root is sure to reach the checkout
        limits = ["--bounding-set=-all"] * ("capabilities" in security) + [f"--reuid={user}"]
        command = [*(container.get("command") or entry), *container.get("args", ())]
        words = ["setpriv", *limits, "env", "-i", *(f"{key}={value}" for key, value in variables.items()), *command]
        if root:  # `env` and `setpriv` are not in that image
            code = f"import os; os.chroot({str(root)!r}); os.execve({command[0]!r}, {command!r}, {variables!r})"
            words = [PYTHON, "-ISc", code]
        script = "\n".join([*lines, f"exec {shlex.join(map(str, words))}"])
        options = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "cwd": container.get("workingDir", "/"),
        } | popen
        unshare = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        started = Container([*unshare, "sh", "-c", script], stdin=subprocess.DEVNULL, text=True, **options)
        atexit.register(started.kill)  # after a failed test
        return started

    def start_daemon(self, template, **image_env):
        self.log, pod = self.folder / "gitmd.log", template | {"metadata": {"uid": "gitmd"}}
        self.socket = self.folder / "pods/gitmd/run/gitmd.sock"
        with self.log.open("w") as log:
            self.daemon = self.start(pod, image_env=image_env, stdout=None, stderr=log)
        wait_for(lambda: "listening" in self.log.read_text() or self.daemon.poll() is not None, "gitmd", 150)
        assert self.daemon.poll() is None, self.log.read_text()

    def stop_daemon(self):
        if self.daemon and self.daemon.poll() is None:
            self.daemon.stop_signal()
            assert self.daemon.wait(60) == 0
