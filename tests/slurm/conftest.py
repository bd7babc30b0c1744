import itertools

import pytest

from demo.cluster import Cluster
from tests import forked
from tests.support import User

_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def _site(public):
    (folder := public / "site").mkdir()
    with Cluster(folder / "slurm", folder / "gitmd.sock", nodes=2) as cluster:
        yield cluster


@pytest.fixture
def cluster(_site):
    """Two nodes. No test may leave one drained."""
    yield _site
    _site.cancel_all()
    assert _site.states() == ["idle", "idle"]


@pytest.fixture
def daemon(cluster):
    """With an empty ledger."""
    daemon = forked.Daemon(cluster.folder.parent, env=cluster.environment)
    daemon.state = daemon.state.with_name(f"state-{next(_NUMBERS)}")
    daemon.config.write_text(f"socket: {daemon.socket}\nstate_dir: {daemon.state}\n")
    yield daemon.start()
    daemon.stop()
    assert "failed" not in daemon.log.read_text()


@pytest.fixture
def user(cluster, daemon, tmp_path):
    return User(tmp_path / "work", cluster.environment)
