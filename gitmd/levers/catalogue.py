"""Every lever, in the order in which they are tried."""

from collections.abc import Iterable

from gitmd.injob.shared.registry import IN_JOB
from gitmd.levers import allocator, caches, collectives, live, malloc, pool, precision, queues, rocm, servers, threads

LEVERS = {
    lever.name: lever
    for lever in (
        precision.TF32,
        pool.DEVICE_POOL,
        caches.COMPILE_CACHE,
        malloc.MALLOC,
        threads.HOST_THREADS,
        allocator.ALLOCATOR,
        queues.QUEUES,
        precision.EMULATION,
        *collectives.LEVERS,
        rocm.KERNEL_ARGUMENTS,
        rocm.HARDWARE_QUEUES,
        rocm.HIPBLASLT,
        *servers.LEVERS,
        *(live.in_trials(lever) for lever in IN_JOB.values() if lever.name != precision.TF32.name),
    )
}
NAMES = tuple(LEVERS)
TUNING_VARIABLES = tuple(
    sorted({name for lever in LEVERS.values() for name in lever.variables + lever.vetoes} - servers.FLAGS)
)


def tolerant(names: Iterable[str]) -> list[str]:
    """Those of these levers that may change a result. A user's own knob is not judged here."""
    return [name for name in names if name in LEVERS and LEVERS[name].numerics == "tolerant"]
