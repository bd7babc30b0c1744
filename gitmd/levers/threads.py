"""OpenMP and BLAS size their pools by the machine's cores, not by the job's share of them."""

from gitmd.levers.lever import Lever, Settings, Situation

_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def _propose(job: Situation) -> list[Settings]:
    counts = sorted({1, job.cpus}) if "threads" in job.libraries else []
    return [dict.fromkeys(_VARIABLES, str(count)) for count in counts]


HOST_THREADS = Lever(
    name="host-threads",
    treats=frozenset({"unknown", "host-bound", "launch-bound", "sync-bound"}),
    variables=_VARIABLES,
    propose=_propose,
    applies_to="programs that load OpenMP or a threaded BLAS",
    numerics="tolerant",  # each thread sums its own part
    several=True,
)
