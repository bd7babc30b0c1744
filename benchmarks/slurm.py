"""A private Slurm with this machine's GPUs, and a gitmd whose ledger starts empty."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from demo.cluster import Cluster, Daemon, gpu_files


@contextlib.contextmanager
def private_slurm(settings: Mapping[str, object] | None = None) -> Iterator[tuple[Cluster, Path]]:
    """Gives the cluster and an empty folder to work in. `settings` are gitmd's."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        daemon = Daemon(folder, settings=settings).start()
        stack.callback(daemon.stop)
        (folder / "work").mkdir()
        yield stack.enter_context(Cluster(folder / "slurm", daemon.socket, gpus=gpu_files())), folder / "work"


class Trials:
    """Follows the trials in a cluster's ledger."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._seen = cluster, set[str]()

    def new(self) -> list[dict[str, Any]]:
        """Those that came since the last call, oldest first."""
        found = json.loads(self._cluster.run("gitm", "ledger", "trials", "--json", check=True).stdout)
        seen, self._seen = self._seen, {trial["id"] for trial in found}
        return sorted((trial for trial in found if trial["id"] not in seen), key=lambda trial: trial["started"])
