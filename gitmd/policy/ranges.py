"""A knob's numeric range, as a finite list of values. Decimals keep `0.1` from becoming `0.10000000000000001`."""

import functools
import re
from decimal import Context, Decimal

INTERVALS = 128
LARGEST, FINEST = Decimal("1e15"), -12


def number(value: object) -> Decimal:
    text = str(value)
    if len(text) <= 32 and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        found = Decimal(text)
        if abs(found) <= LARGEST and int(found.as_tuple().exponent) >= FINEST:
            return found
    raise ValueError(f"{text[:40]!r} should be a number within 1e15 of zero, with at most {-FINEST} decimals")


def ends(value: object) -> object:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("should be its two ends, as in [1, 256]")
    return value


def check(low: Decimal, high: Decimal, step: Decimal | None, log: bool) -> None:
    if low >= high:
        raise ValueError(f"a range goes from low to high, not from {low} to {high}")
    if step is not None and not 0 < step <= high - low:
        raise ValueError(f"'step' should be above 0 and at most {high - low}, the range's width")
    if log and low <= 0:
        raise ValueError("'scale: log' needs a range above 0")


@functools.lru_cache(maxsize=64)
def points(first: str, last: str, step: Decimal | None, log: bool) -> tuple[str, ...]:
    """Rising. The ends come as text because 1 and 1.0 are equal, but only the first asks for whole numbers."""
    low, high = Decimal(first), Decimal(last)
    if step is None and all(int(end.as_tuple().exponent) >= 0 for end in (low, high)):
        step = Decimal(1)
    elif step is None and not log:
        step = Decimal(10) ** ((high - low).adjusted() - 2)
    found = set()
    for share in (Decimal(index) / INTERVALS for index in range(INTERVALS + 1)):
        value = low * (high / low) ** share if log else low + (high - low) * share
        if step is None:
            found.add(min(high, max(low, Context(prec=3).plus(value))))
        else:
            found.add(low + step * min(round((value - low) / step), int((high - low) / step)))
    return tuple(f"{value.normalize():f}" for value in sorted(found))
