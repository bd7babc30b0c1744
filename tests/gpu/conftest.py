import pytest

from demo.cluster import BIN, Cluster, Daemon, gpu_files


@pytest.fixture(scope="module")
def cluster(request, public):
    """Slurm with this machine's GPUs, and the gitmd that the module's GITMD starts."""
    (folder := public / request.path.stem).mkdir()
    daemon = Daemon(folder, getattr(request.module, "GITMD", [BIN / "gitmd"])).start()
    with Cluster(folder / "slurm", daemon.socket, gpus=gpu_files()) as cluster:
        yield cluster
    daemon.stop()
