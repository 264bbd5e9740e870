"""Tells whose buffer an operand is, and so whether a kernel may write into it.

The finished jaxpr states that for a program's operands, and the program passes it on to its calls.
"""

import contextlib
import contextvars
import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax.extend.mlir import ir

from jax_mta._base.sharding import Axes
from jax_mta._launch.custom_call import Operand
from jax_mta._launch.dataflow.values import buffer_of, is_our_call


class Owner(enum.Enum):
    NEEDED = "any value that later code reads"
    KEPT = "an argument of the step that the caller keeps"
    DONATED = "an argument of the step that the caller has donated"
    CARRIED = "the carry of a loop, or a result of our own in-place call"
    COMPUTED = "any other value"


class Surroundings(NamedTuple):
    owners: dict[ir.Value, Owner]
    manual_axes: Axes  # Those that the innermost shard_map has made manual.


# None for a call that is lowered outside of any program, as the hook has not seen it.
surroundings = contextvars.ContextVar[Surroundings | None]("surroundings", default=None)


@contextlib.contextmanager
def surrounded_by(owners: Iterable[tuple[ir.Value, Owner]], manual_axes: Axes) -> Iterator[None]:
    by_buffer = {buffer_of(value): owner for value, owner in owners}
    token = surroundings.set(Surroundings(by_buffer, manual_axes))
    try:
        yield
    finally:
        surroundings.reset(token)


def owner_of(operand: Operand) -> Owner:
    value, known = buffer_of(operand.value), surroundings.get()
    if known and value in known.owners:
        return known.owners[value]
    if isinstance(value.owner, ir.Block):
        return Owner.NEEDED
    return Owner.CARRIED if is_our_call(value.owner.operation, in_place=True) else Owner.COMPUTED
