"""Pods, and their admission without an API server."""

import base64
import copy
import json

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gitmd.kubernetes import webhook
from gitmd.kubernetes.mutation import Namespace

KEY = Ed25519PrivateKey.generate()
PUBLIC_KEY = KEY.public_key().public_bytes_raw().hex()


def pod(*command, annotations=None, spec=None, **container):
    container = {"name": "main", "image": "example.org:5000/lab/train:1"} | container
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "train", "annotations": {"gitm/mode": "on"} if annotations is None else annotations},
        "spec": {"containers": [container | ({"command": list(command)} if command else {})]} | (spec or {}),
    }


def admit(given, namespace="lab", obstacle=None, operation="CREATE", key=KEY):
    """The pod as it would be stored, and the warnings."""
    request = {"uid": "1", "operation": operation, "namespace": namespace, "object": copy.deepcopy(given)}
    response = webhook.review(request, lambda name: Namespace(name, f"uid-{name}", obstacle), key)["response"]
    assert response["allowed"]
    stored = copy.deepcopy(given)
    for change in json.loads(base64.b64decode(response.get("patch", "")) or "[]"):
        *path, last = change["path"].split("/")[1:]
        owner = stored
        for step in path:
            owner = owner[int(step) if step.isdigit() else step]
        owner[last] = change["value"]
    return stored, response.get("warnings", [])
