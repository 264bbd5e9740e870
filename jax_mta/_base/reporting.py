"""Tells the user which route ran, and why: by log, by warning, and in a record for `explain`."""

import contextlib
import dataclasses
import logging
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax

from jax_mta._base.sharding import Shape

logger = logging.getLogger("jax_mta")

_warned: set[str] = set()
_warned_lock = threading.Lock()


class PerformanceWarning(UserWarning):
    """A `UserWarning` that the result is right, but slower than it could be.

    The message says what to change, and comes once in a process.
    """


class PrecisionWarning(UserWarning):
    """A `UserWarning` that rounding will spoil the training.

    `fuse` gives it for a second moment in f16, and for hyperparameters that
    `optax.inject_hyperparams` has rounded to a half type.

    The message says what to change, and comes once in a process.
    """


UNNAMED = "(unnamed)"  # What `explain` calls an array that is no argument's leaf.


class Name(NamedTuple):
    """A leaf's name for `explain`. It is blank otherwise, so that equal calls compare equal."""

    caller: str = ""
    path: str = ""


class Named(Protocol):
    @property
    def name(self) -> Name: ...


class KernelCall(NamedTuple):
    op: str
    platform: str
    names: Sequence[Name]
    pointers: int  # In a table, for each leaf.
    bytes_moved: int
    least_bytes: int  # If no update were stored.
    identity: Hashable = None  # Equal for calls that XLA will merge.
    # If XLA splits the call, the bytes are those of whole leaves, which have these shapes.
    unsplit_shapes: Sequence[Shape] = ()
    rows: int = 1  # How many entries of a table each leaf takes.


class ReferenceCall(NamedTuple):
    op: str
    names: Sequence[Name]
    reason: str
    scope: str | None  # The named scope of a traced reference, to tell if it becomes dead code.


@dataclasses.dataclass(frozen=True)
class MatrixStack:
    """Matrices of one shape, which are worked on together. A part of an `Explanation`.

    Attributes:
        leaves: The paths of the leaves that the matrices come from.
        matrices: How many matrices there are.
        shape: The shape of each.
        dtype: The dtype of Muon's Newton-Schulz steps, or else of the matrices.
        form: The form of those steps, "Gram" or "standard". None for any other function.
        reason: Why their symmetric products are computed in full. None if only half of each is.
        devices: How many devices share the matrices. On a mesh, XLA may still divide the stack by
            its leaves' shardings.
    """

    leaves: tuple[str, ...] = dataclasses.field(repr=False)
    matrices: int
    shape: Shape
    dtype: str
    form: str | None
    reason: str | None
    devices: int


@dataclasses.dataclass(frozen=True)
class StatePart:
    """The size of one kind of state, under precision options. A part of an `Explanation`.

    Attributes:
        function: The function that was given the options, such as "adamw" or "fuse".
        name: "masters", a moment's name, "scales", or "other" for what stays as Optax has it.
        dtypes: The dtypes of its arrays.
        bytes_held: The size of the whole arrays, however they are split or replicated.
    """

    function: str
    name: str
    dtypes: tuple[str, ...]
    bytes_held: int


@dataclasses.dataclass(eq=False)
class Record:
    calls: list[KernelCall | ReferenceCall] = dataclasses.field(default_factory=list)
    advice: list[str] = dataclasses.field(default_factory=list)
    stacks: list[MatrixStack] = dataclasses.field(default_factory=list)
    state: list[StatePart] = dataclasses.field(default_factory=list)
    # Bytes for each element of arrays of a shape: what XLA moves, and the least for all the update.
    xla_bytes: dict[Shape, float] = dataclasses.field(default_factory=lambda: defaultdict(int))
    least_bytes: dict[Shape, float] = dataclasses.field(default_factory=lambda: defaultdict(int))
    xla_work: dict[str, None] = dataclasses.field(default_factory=dict)  # Its places in the source.
    remarks: list[str] = dataclasses.field(default_factory=list)
    has_unmarked_optimizer: bool = False  # One that is not ours, in a step with no decorator.
    is_lowering: bool = False


# Under a new record, JAX finds nothing in its caches, and traces and lowers everything again.
recording = jax.make_user_context(None)


def record() -> Record | None:
    return recording.value


@contextlib.contextmanager
def lowering_a_program() -> Iterator[None]:
    """Keeps the record's estimates to the step, which is the last outermost program to be lowered.

    Other programs are lowered on the way, such as each operation under `ensure_compile_time_eval`.
    """
    if not (current := record()):
        yield
    elif current.is_lowering:
        with recording(None):
            yield
    else:
        for estimate in current.xla_bytes, current.least_bytes, current.xla_work:
            estimate.clear()
        current.has_unmarked_optimizer, current.is_lowering = False, True
        try:
            yield
        finally:
            current.is_lowering = False


def warn_once(message: str, category: type[Warning] = PerformanceWarning) -> None:
    if current := record():
        current.advice.append(message)
        return
    with _warned_lock:
        if message in _warned:
            return
        _warned.add(message)
    warnings.warn(f"jax_mta: {message}", category, stacklevel=2)


def in_brief(paths: Sequence[str]) -> str:
    """Lists leaves. Those whose paths differ only in their numbers, as layers do, stand once."""
    alike = defaultdict(list)
    for path in paths:
        alike[re.sub(r"\d+", "*", path)].append(path or "(the root)")
    return ", ".join(
        f"{key} ({len(x)})" if len(x) > 2 else ", ".join(x) for key, x in alike.items()
    )


def log_kernel(op: str, platform: str, leaves: int, calls: int) -> None:
    logger.info("%s: %s kernel, leaves: %d, calls: %d", op, platform, leaves, calls)


def note_reference(op: str, names: Sequence[Name], reason: str, scope: str | None = None) -> None:
    """Reports a reference while lowering, when dead code is gone. To trace, use `by_reference`."""
    logger.info("%s: reference, leaves: %d, because %s", op, len(names), reason)
    if current := record():
        current.calls.append(ReferenceCall(op, names, reason, scope))


@contextlib.contextmanager
def by_reference(op: str, leaves: Sequence[Named], reason: str) -> Iterator[None]:
    """Reports the reference that is traced inside it."""
    current = record()
    scope = f"jax_mta_reference_{len(current.calls)}_" if current else None
    note_reference(op, [leaf.name for leaf in leaves], reason, scope)
    with jax.named_scope(scope) if scope else contextlib.nullcontext():
        yield
