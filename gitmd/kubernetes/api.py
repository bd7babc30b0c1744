"""The few calls that the webhook makes to the Kubernetes API, as its pod's service account."""

import http.client
import json
import os
import ssl
from pathlib import Path
from typing import Any

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TIMEOUT_S = 1.5  # an admission makes up to two calls, and has 5 s


class ApiError(ValueError):
    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self) -> None:
        self._host, self._port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
        self.namespace = (ACCOUNT / "namespace").read_text().strip()

    def call(self, method: str, path: str, body: object = None) -> Any:
        """The kubelet replaces the token and the authority's certificate, so each call reads them."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        try:
            headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text().strip()}", "Content-Type": kind}
            context = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
            connection = http.client.HTTPSConnection(self._host, self._port, timeout=TIMEOUT_S, context=context)
            try:
                connection.request(method, path, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                said = json.load(response)
            finally:
                connection.close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ApiError(None, f"the API server did not answer the webhook ({error})") from None
        if response.status >= 300:
            raise ApiError(response.status, said.get("message", f"status {response.status}"))
        return said
