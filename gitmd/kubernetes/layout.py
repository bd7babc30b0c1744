"""The node's folders. Each has the same path on the host, in gitmd and in a pod, so stored settings hold in all."""

from pathlib import Path

STATE = Path("/var/lib/gitm-kubernetes")
SHARE = STATE / "share"  # read-only in every admitted pod
SOCKET = SHARE / "pods.sock"
CURRENT = SHARE / "current"
HOOK = CURRENT / "gitmd/native/gitm-pod.so"


def spools(tenant: int) -> Path:
    return STATE / "spool" / str(tenant)


def caches(tenant: int) -> Path:
    return STATE / "cache" / str(tenant)
