"""What a kernel computes for one element, as a list of instructions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_mta._ir import operations


class Instruction(NamedTuple):
    """An operation on earlier instructions, or else one of these, with its `detail`:

    array     the kernel's array of that number
    scalar    the leaf's scalar of that number
    constant  that integer
    """

    op: str
    args: tuple[int, ...]
    dtype: np.dtype
    detail: int = 0


class Variant(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: tuple[int | None, ...]  # For each array, the instruction that is written to it.
    sums: tuple[int | None, ...]  # The instructions that give their terms.
    maxima: tuple[int | None, ...]
    replaced: tuple[int, ...]  # The arrays whose result takes the place of their input.
    spare: tuple[int, ...]  # The other arrays whose input is not needed afterwards.
    positional: bool  # A kernel's lane holds adjacent elements, and knows which.
    access: tuple[
        int, ...
    ] = ()  # The `Access` of each slot, if the kernel takes the leaf in tiles.

    @property
    def takes_whole_rows(self) -> bool:
        return any(each.op in operations.ROW_TOTALS for each in self.instructions)

    def evaluate(self, scalars: Any, arrays: Sequence[Any], row: Sequence[int]) -> list[list[Any]]:
        """The results and the terms of the sums and maxima, from jax.lax. A row has those axes."""
        values: list[Any] = []
        for op, args, dtype, detail in self.instructions:
            if op in ("array", "scalar"):
                values.append((arrays if op == "array" else scalars)[detail])
            elif op == "constant":
                values.append(np.array(detail).astype(dtype))
            elif op in operations.ROW_TOTALS:
                values.append(operations.row_total(op, values[args[0]], row))
            else:
                values.append(operations.evaluate(op, dtype, [values[arg] for arg in args]))
        groups = self.results, self.sums, self.maxima
        return [[None if n is None else values[n] for n in numbers] for numbers in groups]
