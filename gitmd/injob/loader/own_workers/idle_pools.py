"""Keeps pools of helpers between a loader's epochs.

A pool is a few descriptors, and its helpers exit once nobody has those. Only one process uses them at a time: a worker
sends them to the program as it exits, and the program closes its own copies once it has forked the next workers.
"""

from __future__ import annotations

import array
import contextlib
import itertools
import os
import resource
import select
import socket
import struct
import threading
import weakref
from collections.abc import Callable

from ...shared.resource_limits import MAX_LOADERS, MAX_WORKERS

MAX_DESCRIPTOR_SHARE = 1 / 8  # of the program's limit, for all idle pools

_LABEL = struct.Struct("qq")  # the numbers of a loader and of one of its workers
_MOST_DESCRIPTORS = MAX_WORKERS + 3
_all: weakref.WeakSet[IdlePool] = weakref.WeakSet()


class IdlePool:
    def __init__(self, descriptors: list[int]) -> None:
        self.descriptors = descriptors  # as `Pool.hand_over` gives them
        _all.add(self)

    def is_alive(self) -> bool:
        poll = select.poll()
        for each in self.descriptors[1:]:
            poll.register(each, select.POLLHUP)
        return not poll.poll(0)

    def take(self) -> list[int]:
        taken, self.descriptors = self.descriptors, []
        return taken

    def close(self, close: Callable[[int], None] = os.close) -> None:
        for each in self.take():
            try:  # noqa: SIM105
                close(each)
            except OSError:
                pass

    __del__ = close


class LoaderPools:
    """One loader's idle pools, by the number of the worker that left each."""

    def __init__(self, number: int) -> None:
        self.number, self.idle = number, dict[int, IdlePool]()


class Store:
    """The program's. It needs two descriptors itself, and only once a loader has been added."""

    def __init__(self) -> None:
        self._loaders: weakref.WeakValueDictionary[int, LoaderPools] = weakref.WeakValueDictionary()
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._sockets: tuple[socket.socket, ...] = ()  # to receive, and to send

    def add_loader(self) -> LoaderPools:
        """Its pools end when the result is dropped."""
        with self._lock:
            if not self._sockets:
                self._sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                for each in self._sockets:
                    each.setblocking(False)
            number = next(self._numbers)
            pools = self._loaders[number] = LoaderPools(number)
            return pools

    def send(self, loader: int, worker: int, pool: IdlePool) -> None:
        """In a worker that is about to exit. If it fails, the helpers exit too."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", pool.descriptors)
        with contextlib.suppress(OSError):
            self._sockets[1].sendmsg([_LABEL.pack(loader, worker)], [rights], socket.MSG_NOSIGNAL)
        pool.close()

    def receive(self) -> None:
        """Call it often: descriptors in transit count against a limit that PyTorch's own transfers share."""
        with self._lock, contextlib.suppress(OSError):
            while self._sockets:
                room = socket.CMSG_SPACE(_MOST_DESCRIPTORS * array.array("i").itemsize)
                label, rights, flags, _ = self._sockets[0].recvmsg(_LABEL.size, room, socket.MSG_CMSG_CLOEXEC)
                pool = IdlePool([each for *_, data in rights for each in array.array("i", data)])
                loader, worker = _LABEL.unpack(label)
                pools = self._loaders.get(loader)
                if pools and not flags & socket.MSG_CTRUNC and self._has_room(pools, pool):
                    pools.idle[worker] = pool
                else:
                    pool.close()

    def _has_room(self, pools: LoaderPools, pool: IdlePool) -> bool:
        loaders = [each for each in self._loaders.values() if each.idle or each is pools]
        held = sum(len(each.descriptors) for loader in loaders for each in loader.idle.values()) + len(pool.descriptors)
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return len(loaders) <= MAX_LOADERS and held <= MAX_DESCRIPTOR_SHARE * limit

    def take(self, pools: LoaderPools) -> dict[int, IdlePool]:
        with self._lock:
            self.receive()
            taken, pools.idle = pools.idle, {}
            return taken

    def close_in_child(self, kept: IdlePool | None) -> None:
        """After a fork, so that the child keeps no helpers alive but those that it may use. It can still send."""
        inherited: list[socket.socket | IdlePool] = [*self._sockets[:1], *_all]
        for each in inherited:
            if each is not kept:
                each.close()

    def close(self) -> None:
        with self._lock:
            for pools in self._loaders.values():
                pools.idle = {}
            sockets, self._sockets = self._sockets, ()
            for each in sockets:
                each.close()
