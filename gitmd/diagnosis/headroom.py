"""The headroom gate: whether 15% is within reach. None means that the evidence does not tell."""

HEADROOM = 1.15

Gate = tuple[bool | None, str]


def exact(speedup: float, dense_share: float, kernel_room: float | None = None) -> Gate:
    """`speedup` leaves the kernels as they are; `kernel_room` is how much faster the card's peaks would let them be."""
    if speedup >= HEADROOM:
        return True, f"the ceiling is at least {HEADROOM}x"
    if kernel_room is not None:
        if speedup * kernel_room < HEADROOM:
            return False, f"stalls and the distance to the card's peak together leave {speedup * kernel_room:.2f}x"
        return None, f"stalls do not amount to 15%; only other kernels could use the {kernel_room:.2f}x to the roofline"
    if dense_share * HEADROOM > 1:
        return False, (
            f"{dense_share:.0%} of the time is in matrix kernels that use 16 bits or fewer, going by their names, "
            "and those are taken to be at the card's limit"
        )
    return None, "stalls do not amount to 15%, and a trace cannot tell whether the kernels themselves could be faster"


def tolerant(unchanged: Gate, dense_share: float, with_matrices: float) -> Gate:
    """`with_matrices` is the ceiling with only the matrix kernels in lower precision."""
    if unchanged[0] or dense_share * HEADROOM > 1:
        return unchanged
    if with_matrices >= HEADROOM:
        return True, f"lower precision in the matrix kernels could give up to {with_matrices:.2f}x"
    return None, "the kernels' names do not show what lower precision would give"
