"""The levers of gitmd/injob as start-up levers: in a trial, each is switched on by a variable."""

from collections.abc import Mapping

from gitmd.injob.shared.registry import IN_JOB, LiveLever
from gitmd.injob.shared.spool_link import variable
from gitmd.levers.lever import Lever, Settings, Situation


def in_trials(lever: LiveLever) -> Lever:
    is_tolerant = lever.numerics == "tolerant"

    def propose(job: Situation) -> list[Settings]:
        return [{variable(lever.name): "tolerant" if is_tolerant else "exact"}] if "torch" in job.libraries else []

    return Lever(
        name=lever.name,
        treats=lever.treats,
        variables=(variable(lever.name),),
        propose=propose,
        applies_to="PyTorch on an NVIDIA GPU",
        vendor="nvidia",
        numerics="tolerant" if is_tolerant else "exact",
    )


def among(settings: Mapping[str, str]) -> list[str]:
    """Those that these settings switch on."""
    return [name for name in IN_JOB if variable(name) in settings]
