"""The real manifest on a real API server. Only the kubelet is a stand-in."""

import base64
import contextlib
import datetime
import http.client
import itertools
import json
import ssl

import pytest

from demo.cluster import wait_for
from gitmd.kubernetes import api, credentials, ticket
from tests.kubernetes.cluster import Cluster
from tests.kubernetes.kubelet import MANIFEST, PYTHON, Kubelet
from tests.kubernetes.pods import pod
from tests.support import policy_text

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
SYSTEM, HOST = "gitm-system", "gitm-webhook.gitm-system.svc"
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def is_admitted(stored):
    return "ticket.gitm/main" in stored["metadata"].get("annotations", {})


class Site:
    def __init__(self, cluster):
        self.cluster = cluster
        assert cluster.kubectl("apply", "-f", MANIFEST).stderr == ""
        cluster.create(
            "default",
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": "node-1", "labels": {"kubernetes.io/os": "linux"}},
            },
        )
        wait_for(lambda: len(cluster.get(SYSTEM, "pods")["items"]) == 3, "the controllers' pods", 240)
        self.pods = {each["spec"]["containers"][0]["name"]: each for each in cluster.get(SYSTEM, "pods")["items"]}
        self.node = Kubelet(
            cluster.folder / "node", lambda name: cluster.get(SYSTEM, "configmap", name).get("data", {})
        )
        self.address = cluster.get(SYSTEM, "service", "gitm-webhook")["spec"]["clusterIP"]
        cluster.namespace("open", "privileged")

    @contextlib.contextmanager
    def webhook(self, port=443):
        """There is no kube-proxy, so it listens on the Service's own address."""
        given = json.loads(json.dumps(self.pods["webhook"]))
        given["spec"]["containers"][0] |= {"args": [f"--host={self.address}", f"--port={port}"], "volumeMounts": []}
        del given["spec"]["containers"][0]["securityContext"]["capabilities"]  # for port 443
        variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(self.cluster.port)}
        account = {api.ACCOUNT: self.cluster.account(SYSTEM, "gitm-webhook")}
        process = self.node.start(given, image_env=variables, extra=account)
        try:
            said = "".join(itertools.takewhile(lambda line: "listening" not in line, process.stderr))
            assert process.poll() is None, said
            if port == 443:
                wait_for(lambda: is_admitted(self.offer("open", pod())[0]), "the API server to trust it", 60)
            yield
            process.stop_signal()
            assert "Traceback" not in process.finish().err
        finally:
            process.kill()

    def offer(self, namespace, given):
        return self.cluster.create(namespace, given, "--dry-run=server")

    def request(self, method, path, body=None, port=443):
        connection = http.client.HTTPConnection(self.address, port, timeout=30)
        connection.connect()
        trust = ssl.create_default_context(cadata=base64.b64decode(self.client()["caBundle"]).decode())
        connection.sock = trust.wrap_socket(connection.sock, server_hostname=HOST)
        connection.request(method, path, body)
        return connection.getresponse().status

    def client(self):
        return self.cluster.get(SYSTEM, "mutatingwebhookconfiguration", "gitm-webhook")["webhooks"][0]["clientConfig"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield Site(cluster.start("privileged"))


def test_a_job_is_admitted_tuned_and_replayed(site, user):
    cluster, node, annotations = site.cluster, site.node, {"gitm/policy": policy_text()}
    given = pod(PYTHON, "job.py", annotations=annotations, spec={"restartPolicy": "Never"}, workingDir=str(user.folder))
    template = {"metadata": {"annotations": annotations}, "spec": given["spec"]}
    cluster.namespace("lab")
    with site.webhook():
        cluster.create(
            "lab",
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "weekly"}, "spec": {"template": template}},
        )
        wait_for(lambda: cluster.get("lab", "pods")["items"], "the job's pod", 120)
        [first] = cluster.get("lab", "pods")["items"]
        second, warnings = cluster.create("lab", given)
        cluster.kubectl("set", "image", "-n", "lab", "pod/train", "main=example.org:5000/lab/train:2")
        edited = cluster.get("lab", "pod", "train")
    node.start_daemon(site.pods["gitmd"])
    try:
        outputs = [node.start(each).finish().out.split("how=")[1] for each in (first, second, edited)]
        assert (outputs, warnings) == (["fast\n"] * 3, "")
        env = {"GITM_SOCKET": f"/proc/{node.daemon.pid}/root/run/gitm/gitmd.sock"}
        tuned, replayed, stale = user.json("ledger", "runs", "--account", "lab", env=env)
    finally:
        node.stop_daemon()
    assert tuned["trials"] and (replayed["trials"], replayed["applied"], replayed["exit_status"]) == (
        0,
        {"HOW": True},
        0,
    )
    assert stale["trials"] and stale["shape"] == tuned["shape"] and stale["context_id"] != tuned["context_id"]
    assert tuned["uid"] == ticket.tenant(cluster.get("lab", "namespace", "lab")["metadata"]["uid"])


def test_every_admissible_pod_stays_admissible(site):
    for level in ("baseline", "restricted"):
        site.cluster.namespace(level, level)
    with site.webhook():
        for level in ("baseline", "restricted"):
            stored, warnings = site.offer(level, pod(securityContext=RESTRICTED))
            assert not is_admitted(stored) and f"gitm: the pod runs unchanged: namespace {level} enforces" in warnings
        stored, warnings = site.offer("open", pod(annotations={"gitm/policy": "version: 1\nbudgte: 5m"}))
        assert not is_admitted(stored) and "gitm/policy:2: unknown key 'budgte'; did you mean 'budget'?" in warnings
        assert not is_admitted(site.offer("open", pod(annotations={}))[0])
        admitted, _ = site.offer("open", pod(name="main", resources={"limits": {"nvidia.com/gpu": 1}}))
        assert site.offer("open", admitted)[0]["spec"] == admitted["spec"]
        assert not is_admitted(site.offer("baseline", admitted | {"metadata": pod()["metadata"]})[0])
    stored, warnings = site.offer("open", pod())
    assert not is_admitted(stored) and warnings == ""


def test_a_default_level_that_no_label_shows(tmp_path):
    with Cluster(tmp_path) as cluster:
        site = Site(cluster.start("baseline"))
        cluster.namespace("unlabelled")
        with site.webhook():
            stored, warnings = site.offer("unlabelled", pod())
    assert not is_admitted(stored) and "enforce=privileged" in warnings and 'PodSecurity "baseline' in warnings


def test_renewal_under_a_running_replica_and_a_second_apply(site):
    cluster, then = site.cluster, datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=80)
    with site.webhook():
        before, public = site.client(), cluster.get(SYSTEM, "configmap", "gitm-public-key")["data"]
        cluster.kubectl("apply", "-f", MANIFEST)
        assert site.client() == before and is_admitted(site.offer("open", pod())[0])
        old = {name: base64.b64encode(data).decode() for name, data in credentials.certificate(HOST, then).items()}
        cluster.kubectl("patch", "-n", SYSTEM, "secret", "gitm-webhook", "-p", json.dumps({"data": old}))
        wait_for(lambda: site.client() != before, "the renewal", 120)
        assert base64.b64decode(site.client()["caBundle"]).endswith(base64.b64decode(old["tls.crt"]))
        wait_for(lambda: is_admitted(site.offer("open", pod())[0]), "the new certificate")
        renewed = site.client()
        with site.webhook(8443):
            assert site.request("GET", "/healthz", port=8443) == 200 and site.client() == renewed
    assert cluster.get(SYSTEM, "configmap", "gitm-public-key")["data"] == public


def test_it_answers_only_the_api_server_and_only_reviews(site):
    review = json.dumps({"request": {"uid": "1", "operation": "CREATE", "namespace": "open", "object": pod()}})
    with site.webhook():
        path = site.client()["service"]["path"]
        calls = (("/", review), (path, "{"), (path, "[]"), (path, review))
        assert [site.request("POST", *call) for call in calls] == [404, 400, 400, 200]


def test_its_account_may_do_little(site):
    cluster, account = site.cluster, f"--as=system:serviceaccount:{SYSTEM}:gitm-webhook"
    for words in (
        "list secrets -n gitm-system",
        "get secrets/other -n gitm-system",
        "create pods -n open",
        "get pods -A",
    ):
        assert cluster.kubectl("auth", "can-i", *words.split(), account, check=False).stdout == "no\n"
    wait_for(lambda: cluster.get("gitm-probe", "resourcequota", "gitm-probe")["status"], "the quota", 120)
    given = pod(spec={"serviceAccountName": "gitm-probe"})
    assert (
        "exceeded quota"
        in cluster.kubectl("create", "-n", "gitm-probe", "-f", "-", account, given=given, check=False).stderr
    )
