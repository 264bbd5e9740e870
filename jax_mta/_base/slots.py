"""Numbers the buffers of a leaf, as ffi/core/op.h does: an input and an output for each array."""

import enum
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


class Access(enum.IntEnum):
    """Which of a leaf's axes the array in a slot has, as in ffi/core/tiles.h."""

    COLUMN, ROW, MATRIX = 1, 2, 4
    COLUMN_SUMS, ROW_SUMS, FULL = 5, 6, 7
    BLOCK, KEPT, ROW_TOTAL = 8, 9, 10
    MAXIMA = 16
