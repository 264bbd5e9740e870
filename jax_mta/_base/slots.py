"""Numbers the buffers of a leaf, as ffi/core/op.h does: an input and an output for each array."""

from collections.abc import Iterable


def input_slot(array: int) -> int:
    return 2 * array


def output_slot(array: int) -> int:
    return 2 * array + 1


def array_of(slot: int) -> int:
    return slot // 2


def is_output(slot: int) -> bool:
    return slot % 2 == 1


def slot_mask(slots: Iterable[int]) -> int:
    """One bit for each of these slots."""
    return sum(1 << slot for slot in slots)
