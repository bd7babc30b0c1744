"""A model of a host thread that feeds one GPU, for traces whose true causes are known."""

import random
from dataclasses import replace

import numpy as np

from gitmd.trace.events import CallKind, Kind, Memory, Trace
from gitmd.trace.native import CALL, CHUNK, HEADER, KERNEL, MAGIC, TRANSFER, VERSION, Chunk, Flag, parse
from tests.fixtures.build import EPOCH_NS

CALLS = {
    CallKind.LAUNCH: "cudaLaunchKernel_v7000",
    CallKind.COPY: "cudaMemcpy_v3020",
    CallKind.SYNCHRONIZATION: "cudaDeviceSynchronize_v3020",
    CallKind.ALLOCATION: "cudaMalloc_v3020",
}


class Program:
    """Times are in microseconds. Each call takes the host 5, and work starts 2 after it at the earliest."""

    def __init__(self, noise: float = 0, seed: int = 0) -> None:
        self.host = self.gpu = 0.0
        self.noise, self.rng, self.names = noise, random.Random(seed), {}
        self.rows = {Chunk.KERNELS: [], Chunk.TRANSFERS: [], Chunk.CALLS: []}

    def launch(self, name: str, us: float, blocks: int = 512, blocking: bool = False) -> "Program":
        columns = {"grid_x": blocks, "grid_yz": (1, 1), "block": (32, 1, 1)}
        return self._work(Chunk.KERNELS, CallKind.LAUNCH, name, us, blocking, columns)

    def copy(self, us: float, size: int, to_host: bool = False) -> "Program":
        source, destination = (Memory.DEVICE, Memory.PAGEABLE)[:: 1 if to_host else -1]
        columns = {"kind": Kind.COPY, "size_bytes": size, "source": source, "destination": destination}
        return self._work(Chunk.TRANSFERS, CallKind.COPY, "copy", us, True, columns)

    def sync(self) -> "Program":
        return self._call(CallKind.SYNCHRONIZATION, max(self.host, self.gpu) + 5)

    def allocate(self, us: float) -> "Program":
        return self._call(CallKind.ALLOCATION, self.host + us)

    def think(self, us: float) -> "Program":
        self.host += us
        return self

    def data(self) -> bytes:
        names = b"".join(name.encode() + b"\0" for name in self.names)
        parts = [HEADER.pack(MAGIC, VERSION, Flag.CALLS | Flag.CLOSED, 7, 0, 1, 0, 0, 0)]
        parts += [CHUNK.pack(Chunk.NAMES, len(names)), names]
        for chunk, record in ((Chunk.KERNELS, KERNEL), (Chunk.TRANSFERS, TRANSFER), (Chunk.CALLS, CALL)):
            rows = np.zeros(len(self.rows[chunk]), record)
            for column in self.rows[chunk][0] if len(rows) else ():
                rows[column] = [row[column] for row in self.rows[chunk]]
            parts += [CHUNK.pack(chunk, rows.nbytes), rows.tobytes()]
        return b"".join(parts)

    def trace(self) -> Trace:
        return replace(parse(self.data()), launch_overhead_ns=0)

    def _work(self, chunk, call, name, us, blocking, columns) -> "Program":
        start = max(self.host + 7, self.gpu + 1)
        self.gpu = start + us * self.rng.lognormvariate(0, self.noise)
        self._add(chunk, name, start, self.gpu, columns)
        return self._call(call, self.gpu + 3 if blocking else self.host + 5)

    def _call(self, kind, end) -> "Program":
        self._add(Chunk.CALLS, CALLS[kind], self.host, end, {"kind": kind, "thread": 1})
        self.host = end
        return self

    def _add(self, chunk, name, start, end, columns) -> None:
        times = {"start_ns": EPOCH_NS + round(start * 1000), "end_ns": EPOCH_NS + round(end * 1000)}
        ids = {"name": self.names.setdefault(name, len(self.names)), "correlation": len(self.rows[Chunk.CALLS]) + 1}
        self.rows[chunk].append(times | ids | columns)


def repeat(step, count: int = 40, **options) -> Program:
    program = Program(**options)
    for index in range(count):
        step(program, index)
    return program


def model(program: Program, layers: int = 6, us: float = 100) -> Program:
    program.launch("embed", us)
    for _ in range(layers):
        program.launch("gemm_bf16", us).launch("softmax", us).launch("gemm_bf16", us).launch("mix", us)
    return program.launch("head", us)
