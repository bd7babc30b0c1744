"""The peaks that NVIDIA and AMD publish, without sparsity."""

import re
from typing import Literal

Resource = Literal["fp8", "fp16", "tf32", "fp32", "fp64", "dram"]
"""Rates are FLOP/s of dense matrix products, and for `dram` bytes read and written a second."""

_COLUMNS: tuple[Resource, ...] = ("fp8", "fp16", "tf32", "fp32", "fp64", "dram")
# In units of 1e12, by the driver's name for the model. The first pattern that fits counts.
_DATASHEETS = {
    r"H100 80GB HBM3": (1979, 989.4, 494.7, 66.9, 66.9, 3.35),
    r"H100 PCIe": (1513, 756, 378, 51.2, 51.2, 2.0),
    r"H200": (1979, 989.4, 494.7, 66.9, 66.9, 4.8),
    r"A100-SXM4-80GB": (None, 312, 156, 19.5, 19.5, 2.039),
    r"A100 80GB PCIe": (None, 312, 156, 19.5, 19.5, 1.935),
    r"A100-(SXM4|PCIE)-40GB": (None, 312, 156, 19.5, 19.5, 1.555),
    r"A40": (None, 149.7, 74.8, 37.4, None, 0.696),
    r"A10": (None, 125, 62.5, 31.2, None, 0.6),
    r"L40S": (733, 362, 183, 91.6, None, 0.864),
    r"L4": (242, 121, 60, 30.3, None, 0.3),
    r"V100-SXM2-\d+GB": (None, 125, None, 15.7, 7.8, 0.9),
    r"V100-PCIE-\d+GB": (None, 112, None, 14, 7, 0.9),
    r"T4": (None, 65, None, 8.1, None, 0.3),
    r"MI300X( OAM)?": (2614.9, 1307.4, 653.7, 163.4, 163.4, 5.3),
    r"MI325X( OAM)?": (2614.9, 1307.4, 653.7, 163.4, 163.4, 6.0),
    # An MI250 or MI250X counts as two GPUs, one a die. The name `MI250X/MI250` does not tell which it is.
    r"MI250X": (None, 191.5, None, 47.9, 47.9, 1.6),
    r"MI250|MI210": (None, 181, None, 45.3, 45.3, 1.6),
}


def datasheet(model: str) -> dict[Resource, float]:
    short = re.sub("^(NVIDIA|Tesla|AMD Instinct) ", "", model)
    row = next((row for name, row in _DATASHEETS.items() if re.fullmatch(name, short)), ())
    return {resource: rate * 1e12 for resource, rate in zip(_COLUMNS, row, strict=False) if rate}
