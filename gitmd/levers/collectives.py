"""How ranks talk to each other. Ranks with different values can hang, so a step gets these on every rank or none.

Those that choose a reduction's algorithm, rings or chunks change the order of its sum, and are tolerant. No eager limit
is lowered: a program that counts on its sends being buffered would then hang.
"""

from collections.abc import Sequence

from gitmd.levers.lever import Lever, Settings, Situation

_GPU = frozenset({"collective-bound"})
_HOST = _GPU | {"unknown", "host-bound"}  # a wait in MPI shows as an idle GPU, if there is a GPU at all
_OMPI = "OMPI_MCA_"


def _lever(
    name: str,
    treats: frozenset[str],
    applies_to: str,
    by_library: dict[str, Sequence[Settings]],
    between_nodes: bool = False,
    vetoes: tuple[str, ...] = (),
    reorders: bool = False,
) -> Lever:
    def propose(job: Situation) -> list[Settings]:
        applies = job.nodes > 1 or not between_nodes
        return [
            dict(each) for library in by_library if applies and library in job.libraries for each in by_library[library]
        ]

    choices = [each for proposals in by_library.values() for each in proposals]
    variables = tuple(dict.fromkeys(variable for each in choices for variable in each))
    return Lever(
        name,
        treats,
        variables,
        propose,
        applies_to,
        "tolerant" if reorders else "exact",
        vetoes,
        several=len(choices) > 1,
    )


LEVERS = (
    _lever(
        "nccl-sockets",
        _GPU,
        "NCCL on several nodes",
        {"nccl": [{"NCCL_SOCKET_NTHREADS": threads, "NCCL_NSOCKS_PERTHREAD": "4"} for threads in ("2", "4")]},
        between_nodes=True,
    ),
    _lever(
        "nccl-fabric",
        _GPU,
        "NCCL on several nodes",
        {"nccl": [{"NCCL_IB_QPS_PER_CONNECTION": "4"}, {"NCCL_CROSS_NIC": "1"}]},
        between_nodes=True,
        reorders=True,
    ),
    _lever("nccl-buffers", _GPU, "NCCL", {"nccl": [{"NCCL_BUFFSIZE": str(8 << 20)}]}, reorders=True),
    _lever(
        "mpi-eager",
        _HOST,
        "Open MPI",
        {"openmpi": [{f"{_OMPI}btl_tcp_eager_limit": str(128 << 10), f"{_OMPI}btl_vader_eager_limit": str(32 << 10)}]},
    ),
    _lever("mpi-yield", _HOST, "Open MPI", {"openmpi": [{f"{_OMPI}mpi_yield_when_idle": "1"}]}),
    _lever(
        "mpi-allreduce",
        _HOST,
        "Open MPI or MPICH",
        {
            "openmpi": [  # recursive doubling, ring, Rabenseifner
                {f"{_OMPI}coll_tuned_allreduce_algorithm": number, f"{_OMPI}coll_tuned_use_dynamic_rules": "1"}
                for number in ("3", "4", "6")
            ],
            "mpich": [
                {"MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": name}
                for name in ("recursive_doubling", "reduce_scatter_allgather")
            ],
        },
        vetoes=(f"{_OMPI}coll_tuned_dynamic_rules_filename", "MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE"),
        reorders=True,
    ),
    _lever("ucx-rendezvous", _HOST, "programs that load UCX", {"ucx": [{"UCX_RNDV_THRESH": "1m"}]}),
)
