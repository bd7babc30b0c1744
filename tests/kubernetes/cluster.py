"""A real etcd, API server and controller manager on loopback. Service addresses are on loopback too."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from demo.cluster import free_port, wait_for

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
INSTALL = (
    "micromamba create -p DIR -c conda-forge etcd kubernetes-server kubernetes-client sysroot_linux-64=2.17; "
    "export GITM_KUBE=DIR"
)


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port, self._token = folder, free_port(), secrets.token_hex(16)
        path = f"{os.environ.get('GITM_KUBE', '/usr')}/bin:{os.environ['PATH']}"
        self._programs = {name: shutil.which(name, path=path) for name in PROGRAMS}
        assert all(self._programs.values()), f"this test needs {', '.join(PROGRAMS)}: {INSTALL}"
        self.authority = folder / "certificates/apiserver.crt"

    def _start(self, name, *words, **flags):
        words = [*words, *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items())]
        log = self.enter_context((self.folder / f"{name}.log").open("w"))
        process = self.enter_context(subprocess.Popen([self._programs[name], *words], stdout=log, stderr=log, env={}))
        self.callback(process.kill)

    def _write(self, name, value):
        (self.folder / name).write_text(value if isinstance(value, str) else json.dumps(value))
        return self.folder / name

    def start(self, default_level):
        """`default_level`: the Pod Security level of namespaces without a label."""
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        addresses = {"listen_client_urls": client, "advertise_client_urls": client, "listen_peer_urls": peer}
        self._start("etcd", "--unsafe-no-fsync", data_dir=self.folder / "etcd", **addresses)
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
        security = {"apiVersion": "pod-security.admission.config.k8s.io/v1", "kind": "PodSecurityConfiguration"}
        plugin = {"name": "PodSecurity", "configuration": security | {"defaults": {"enforce": default_level}}}
        admission = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": [plugin]}
        self._start(
            "kube-apiserver",
            etcd_servers=client,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",
            service_cluster_ip_range=f"127.{100 + secrets.randbelow(100)}.0.0/24",
            cert_dir=self.authority.parent,
            authorization_mode="RBAC",
            token_auth_file=self._write("tokens.csv", f"{self._token},admin,1,system:masters\n"),
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=self._write("accounts.key", key.decode()),
            service_account_signing_key_file=self.folder / "accounts.key",
            admission_control_config_file=self._write("admission.json", admission),
        )
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.authority)}
        config = {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
        config["clusters"] = [{"name": "test", "cluster": server}]
        config["users"] = [{"name": "test", "user": {"token": self._token}}]
        config["contexts"] = [{"name": "test", "context": {"cluster": "test", "user": "test"}}]
        self._config = self._write("kubeconfig", config)
        wait_for(lambda: self.kubectl("get", "--raw=/readyz", check=False).stdout == "ok", "the API server", 240)
        controllers = "serviceaccount,resourcequota,job,daemonset,deployment,replicaset"
        options = {"kubeconfig": self._config, "controllers": controllers, "leader_elect": "false", "secure_port": 0}
        self._start("kube-controller-manager", **options)
        return self

    def kubectl(self, *words, given=None, check=True):
        own = [f"--kubeconfig={self._config}", f"--cache-dir={self.folder}/cache"]
        command, text = [self._programs["kubectl"], *own, *map(str, words)], given and json.dumps(given)
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120, env={})
        assert not (check and done.returncode), done.stderr
        return done

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", "-n", namespace, *what, "-o", "json").stdout)

    def create(self, namespace, given, *flags):
        """What was stored, and the warnings."""
        done = self.kubectl("create", "-n", namespace, "-f", "-", "-o", "json", *flags, given=given)
        return json.loads(done.stdout), done.stderr

    def namespace(self, name, level=None):
        labels = {"pod-security.kubernetes.io/enforce": level} if level else {}
        self.create(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        wait_for(lambda: self.get(name, "serviceaccounts")["items"], "its service account", 120)

    def account(self, namespace, name):
        """The folder that a kubelet would give a pod of this service account."""
        (folder := self.folder / name).mkdir(exist_ok=True)
        (folder / "token").write_text(self.kubectl("create", "token", "-n", namespace, name).stdout)
        (folder / "namespace").write_text(namespace)
        shutil.copy(self.authority, folder / "ca.crt")
        return folder
