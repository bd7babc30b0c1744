"""The driver's work queues: how deep each is, and how many streams get one of their own."""

from gitmd.levers.lever import Lever

_CHOICES = {"CUDA_SCALE_LAUNCH_QUEUES": "4x", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}

QUEUES = Lever(
    name="stream-queues",
    treats=frozenset({"launch-bound", "transfer-bound", "serialized"}),
    variables=tuple(_CHOICES),
    propose=lambda job: [{name: value} for name, value in _CHOICES.items() if "cuda" in job.libraries],
    applies_to="CUDA programs",
    vendor="nvidia",
    several=True,
    vetoes=("CUDA_LAUNCH_BLOCKING",),
)
