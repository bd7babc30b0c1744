import datetime
import re
import tomllib

import pytest
from cryptography import x509

from gitmd.kubernetes import credentials, layout, ticket, webhook
from gitmd.kubernetes.api import ApiError
from tests.kubernetes.kubelet import MANIFEST
from tests.kubernetes.pods import KEY, PUBLIC_KEY, admit, pod
from tests.support import ROOT

GPU = {"limits": {"nvidia.com/gpu": "2", "cpu": "2500m"}}
SIDECAR = {"name": "proxy", "image": "proxy:1"}


def tickets(stored):
    found = stored["metadata"]["annotations"].items()
    return {key[12:]: ticket.verified(text, PUBLIC_KEY) for key, text in found if key.startswith("ticket.gitm/")}


def variables(stored):
    return {each["name"]: each.get("value") for each in stored["spec"]["containers"][0]["env"]}


def test_it_only_adds_and_signs_what_the_api_server_said():
    own = [{"name": "LD_PRELOAD", "value": "x.so"}, {"name": "PYTHONPATH", "valueFrom": {"secretKeyRef": {}}}]
    given = pod("python", "a.py", env=own, envFrom=[{"configMapRef": {"name": "x"}}], resources=GPU)
    stored, warnings = admit(given)
    [before], [after] = given["spec"]["containers"], stored["spec"]["containers"]
    assert warnings == [] and after["env"][:2] == own
    assert {key for key in after if after[key] != before.get(key)} == {"env", "volumeMounts"}
    assert all(each["name"].startswith(("GITM_RUN_", "LD_AUDIT")) for each in after["env"][2:])
    said = tickets(stored)["main"]
    assert (said.namespace, said.repository, said.cpus, said.gpus) == ("lab", "example.org:5000/lab/train", 3, 2)
    assert 1 << 32 < said.tenant < 1 << 53


def test_a_second_call_changes_nothing_even_after_another_webhook():
    stored, _ = admit(pod())
    assert admit(stored) == (stored, [])
    stored["spec"]["containers"][0]["env"].append({"name": "PROXY", "value": "1"})
    stored["spec"]["containers"].insert(0, SIDECAR)
    stored["spec"]["volumes"].append({"name": "certificates", "emptyDir": {}})
    assert admit(stored) == (stored, [])


def test_a_copy_in_another_namespace_keeps_nothing_of_the_first():
    stored, _ = admit(pod())
    assert admit(stored, "other")[0] == admit(pod(), "other")[0] != stored
    refused, _ = admit(stored, "other", "no hostPath")
    assert refused["spec"]["volumes"] == refused["spec"]["containers"][0]["env"] == [] and not tickets(refused)


def test_an_edited_image_gets_a_new_ticket_and_no_other_change():
    stored, _ = admit(pod())
    stored["spec"]["containers"][0]["image"] = "lab/train:2@sha256:ab"
    edited, _ = admit(stored, operation="UPDATE")
    assert edited["spec"] == stored["spec"]
    assert (tickets(edited)["main"].image, tickets(edited)["main"].repository) == ("lab/train:2@sha256:ab", "lab/train")
    assert admit(pod(), operation="UPDATE") == (pod(), [])


def test_which_containers_it_takes():
    given = pod(resources=GPU, spec={"initContainers": [SIDECAR | {"name": "fetch"}]})
    given["spec"]["containers"].insert(0, SIDECAR)
    assert list(tickets(admit(given)[0])) == ["main"]
    given["metadata"]["annotations"]["gitm/containers"] = "proxy, fetch"
    assert list(tickets(admit(given)[0])) == ["proxy", "fetch"]


@pytest.mark.parametrize(
    ("annotations", "mode", "policy"),
    [
        ({"gitm/mode": " Replay\n"}, "replay", b""),
        ({"gitm/mode": "true"}, "on", b""),
        ({"gitm/policy": "Tolerant"}, "on", (ROOT / "policies/tolerant.yaml").read_bytes()),
        ({"gitm/policy": "\ufeffversion: 1\r\n"}, "on", b"\xef\xbb\xbfversion: 1\r\n"),
    ],
)
def test_annotations_as_people_write_them(annotations, mode, policy):
    said = variables(admit(pod(annotations=annotations))[0])
    assert (said["GITM_RUN_MODE"], said.get("GITM_RUN_POLICY", "")) == (mode, policy.hex())


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (pod(annotations={"gitm/mode": "off", "gitm/policy": "exact"}), None),
        (pod(annotations={"gitm/mode": "replya"}), "did you mean 'replay'?"),
        (pod(annotations={"gitm/mod": "on"}), "did you mean 'gitm/mode'?"),
        (pod(annotations={"gitm/policy": "/etc/passwd"}), "neither YAML nor a named policy"),
        (pod(annotations={"gitm/policy": "version: 1\nnumeric: exact"}), "gitm/policy:2: unknown key 'numeric'"),
        (pod(annotations={"gitm/policy": "version: 1\n" + "#" * 40_000}), "at most 32768 bytes"),
        (pod(annotations={"gitm/mode": "on", "gitm/containers": "mian"}), "no container 'mian'; the pod has main"),
        (pod(annotations={"gitm/mode": "on", "notes": "x" * 262_100}), "no room"),
        (pod(spec={"shareProcessNamespace": True}), "shareProcessNamespace"),
        (pod(spec={"hostUsers": False}), "hostUsers"),
        (pod(spec={"os": {"name": "windows"}}), "needs Linux"),
        (pod(spec={"volumes": [{"name": "gitm-cache", "emptyDir": {}}]}), "gitm-cache is gitm's own"),
        (pod(volumeMounts=[{"name": "data", "mountPath": "/var/lib/"}]), "its mount at /var/lib overlaps"),
        (pod(env=[{"name": "LD_AUDIT", "value": "mine.so"}]), "it sets LD_AUDIT"),
        (pod(spec={"containers": None}), "the webhook failed (TypeError)"),
    ],
)
def test_what_it_cannot_serve_is_left_as_it_is(given, why):
    stored, warnings = admit(given)
    assert stored == given
    assert [why in each and len(each) <= 256 for each in warnings] == [True] * bool(why)


def test_a_probe_rules_out_trials():
    stored, [warning] = admit(pod(annotations={"gitm/mode": "tune"}, livenessProbe={}))
    assert "gets no trials: its livenessProbe" in warning and variables(stored)["GITM_RUN_AWAITED"] == "1"


def test_it_allows_the_pod_when_the_api_server_does_not_answer():
    def look_up(name):
        raise ApiError(None, "no answer")

    request = {"uid": "7", "operation": "CREATE", "namespace": "lab", "object": pod()}
    expected = {"uid": "7", "allowed": True, "warnings": ["gitm: the pod runs unchanged: no answer"]}
    assert webhook.review(request, look_up, KEY)["response"] == expected


def test_the_certificate_is_renewed_in_time_and_the_signing_key_stays():
    def after(days, data):
        return credentials.renewed(data, "host.svc", datetime.datetime.now(datetime.UTC) + datetime.timedelta(days))

    first = after(0, {})
    assert after(59, first) == first
    second = after(61, first)
    assert (second["previous.crt"], second["ticket.key"]) == (first["tls.crt"], first["ticket.key"])
    ends = [x509.load_pem_x509_certificate(each["tls.crt"]).not_valid_after_utc for each in (first, second)]
    assert (ends[1] - ends[0]).days == 61
    assert after(0, first | {"tls.key": second["tls.key"]})["tls.crt"] != first["tls.crt"]


def test_the_manifest_names_this_version_and_these_folders():
    text, version = MANIFEST.read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert set(re.findall(r"image: (\S+)", text)) == {f"gitm:{version}"}
    assert set(re.findall(r"/var/lib/[\w-]+", text)) == {str(layout.STATE)}


def test_the_webhook_outside_a_cluster(user):
    command = ("python", "-c", "from gitmd.kubernetes.webhook import main; main()")
    user.env.pop("KUBERNETES_SERVICE_HOST", None)
    assert "runs in a pod" in user.run(*command, status=2).stderr


def test_a_pods_own_mount_does_not_become_one_of_gitms_volumes():
    changed, warnings = admit(pod("true", volumeMounts=[{"name": "gitm-share", "mountPath": "/mine"}]))
    assert not changed["spec"].get("volumes") and "gitm-share is gitm's own" in warnings[0]
