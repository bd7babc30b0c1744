from typing import Any, TypeVar

import numpy as np
from typing_extensions import TypeAliasType

from gitmd.trace import builder


def test_a_columns_type_is_found_in_either_spelling_of_numpys_alias():
    scalar = TypeVar("scalar")
    before = np.ndarray[tuple[Any, ...], np.dtype[scalar]]
    for alias in (before, TypeAliasType("NDArray", before, type_params=(scalar,))):
        assert builder._scalar(alias[np.uint16]) is np.uint16
