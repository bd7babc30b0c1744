"""The ports of throw-away clusters and of tests' servers."""

import socket

import pytest

from demo import cluster


def test_a_free_port_is_none_that_the_kernel_hands_out():
    """With Linux's default range."""
    assert max(cluster.free_port() for _ in range(20)) < 32768


def test_a_port_is_given_once_and_never_while_in_use(monkeypatch):
    given = cluster.free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(cluster.random.SystemRandom, "sample", lambda *_: [given, taken.getsockname()[1]])
        with pytest.raises(OSError, match="no free port"):
            cluster.free_port()
    socket.create_server(("127.0.0.1", given)).close()
