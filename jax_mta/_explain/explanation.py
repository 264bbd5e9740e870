"""`explain`: what a step was lowered to, and what to change."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_mta._base import reporting
from jax_mta._base.reporting import KernelCall, MatrixStack, Record, ReferenceCall, StatePart
from jax_mta._base.sharding import Shape
from jax_mta._explain import hlo
from jax_mta._native.backends import BACKENDS
from jax_mta._optax.wrappers.fuse import JIT_GOES_ABOVE

# XLA copies some small arrays in any case. Copies get advice only above this share of the bytes.
_NOTABLE_COPIES = 0.05


@dataclasses.dataclass(frozen=True)
class Route:
    """How a group of leaves is computed: one row of the table that `explain` prints.

    The counts and the bytes are 0 for the reference, which XLA may fuse into other work.

    Attributes:
        function: The function that you called, such as "adamw".
        op: What it computes for these leaves, such as "adam" or "sum_squares".
        kernel: True if a kernel runs, and False if the `jax.numpy` reference does.
        reason: Why the reference runs. None for a kernel.
        leaves: The paths of the leaves. State that `fuse` updates apart from its parameter has a
            path of its own, such as `state[0].mu`, and an intermediate array is `(unnamed)`.
        calls: How many custom calls XLA makes.
        launches: How many kernels those start, when they are not captured in a CUDA graph.
        table_bytes: The size of the largest table of leaves that a launch gets.
        bytes_moved: What the kernels read and write.
        least_bytes: The same without the updates, which need never be stored.
    """

    function: str
    op: str
    reason: str | None
    leaves: tuple[str, ...] = dataclasses.field(repr=False)
    calls: int = 0
    launches: int = 0
    table_bytes: int = 0
    bytes_moved: int = 0
    least_bytes: int = 0

    @property
    def kernel(self) -> bool:
        return self.reason is None


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` has found, as a frozen dataclass. `str` gives the text that it prints.

    Bytes are those of one device. A kernel that may skip its work counts as if it always ran, and a
    loop's body counts once. The estimate for XLA may be too low, as it assumes that XLA fuses all
    it can. The wording of reasons and advice may change between releases.

    Attributes:
        advice: Sentences that say what to change. It is empty if there is nothing.
        routes: A `Route` for each group of leaves.
        calls, launches: The totals over the routes.
        bytes_moved: What the update reads and writes: the routes' bytes, and the next two.
        copied_bytes: What XLA reads and writes to copy leaves before and after the kernels.
        xla_bytes: An estimate for the part of the update that XLA runs, references included.
        xla_work: Where that part is from: functions of Optax, or lines of your code.
        fused_bytes: What the update would move if that part were fused too. 0 if there is none.
        least_bytes: The least that the update could move.
        remarks: With Muon, which leaves it orthogonalizes and which it leaves to AdamW.
        stacks: A `MatrixStack` for each stack of matrices.
        state: With precision options, a `StatePart` for each kind of state.
    """

    routes: tuple[Route, ...]
    copied_bytes: int
    advice: tuple[str, ...]
    xla_bytes: int = 0
    fused_bytes: int = 0
    stacks: tuple[MatrixStack, ...] = ()
    state: tuple[StatePart, ...] = ()
    xla_work: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @property
    def calls(self) -> int:
        return sum(route.calls for route in self.routes)

    @property
    def launches(self) -> int:
        return sum(route.launches for route in self.routes)

    @property
    def bytes_moved(self) -> int:
        return sum(route.bytes_moved for route in self.routes) + self.copied_bytes + self.xla_bytes

    @property
    def least_bytes(self) -> int:
        return self.fused_bytes or sum(route.least_bytes for route in self.routes)

    def __str__(self) -> str:
        lines = _table(self.routes) if self.routes else []
        for route in self.routes:
            if not route.kernel:
                leaves = _first(route.leaves, 3)
                lines.append(f"{route.function}: the reference takes {leaves}: {route.reason}.")
        lines += [*self.remarks, *map(_describe, self.stacks)]
        for part in self.state:
            name = "other state" if part.name == "other" else part.name
            held = f"{_size(part.bytes_held)} in {' and '.join(part.dtypes)}"
            lines.append(f"{part.function} holds {held} as {name}.")
        if self.xla_bytes:
            lines.append(f"XLA runs a part of the update: {', '.join(self.xla_work)}.")
            lines.append(
                f"The update moves about {_size(self.bytes_moved)}, and XLA's own kernels "
                f"{_size(self.xla_bytes)} of that. The least possible is {_size(self.least_bytes)}."
            )
        elif self.least_bytes:
            moved, ratio = _size(self.bytes_moved), self.bytes_moved / self.least_bytes
            lines.append(f"The kernels' leaves move {moved}, {ratio:.2f} times the least possible.")
        lines += [f"* {line}" for line in self.advice]
        return "\n".join(lines + ["Nothing to change."] * (not self.advice and not self.xla_bytes))


def explain(step: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Compiles `step` without running it, and prints how its update will run and what to change.

    Args:
        step: A function. Give it jitted, so that its donations and shardings count. That may be by
            `jax.jit`, `nnx.jit`, `eqx.filter_jit` or `jax.pmap`.
        *args, **kwargs: Its arguments, as arrays or `jax.ShapeDtypeStruct`s. None is donated.

    Returns:
        An `Explanation` with what was printed.

    >>> import jax_mta, optax
    >>> tx, params = jax_mta.sgd(0.1), jax.numpy.ones(1000)
    >>> def step(params, state, grads):
    ...     updates, state = tx.update(grads, state, params)
    ...     return optax.apply_updates(params, updates), state
    >>> found = explain(jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params), params)
    function  op   route   leaves  calls  launches  table    moved    least
    sgd       sgd  kernel       1      1         1    4KB  12.0 kB  12.0 kB
    The kernels' leaves move 12.0 kB, 1.00 times the least possible.
    Nothing to change.
    """
    record = Record()
    jitted: Any = step if hasattr(step, "lower") else jax.jit(step)
    with reporting.recording(record):
        lowered = jitted.lower(*args, **kwargs)
    lowered = getattr(lowered, "lowered", lowered)  # Equinox and Flax wrap JAX's.
    compiled = lowered.compile()
    module = hlo.CompiledModule(compiled.as_text())

    groups, shards = collections.defaultdict(list), _shard_sizes(lowered, compiled)
    for call in _surviving(record, lowered.as_text(debug_info=True), module.call_counts()):
        own = _on_one_device(call, shards) if isinstance(call, KernelCall) else call
        groups[call.names[0].caller, call.op, getattr(call, "reason", None)].append(own)
    routes = tuple(_route(*key, calls) for key, calls in groups.items())

    if getattr(step, "is_above_a_jit", False) and step is not jitted:
        record.advice[:] = [JIT_GOES_ABOVE + " The figures are for that order."]
    by_xla, least = (
        round(sum(size * shards.get(shape, math.prod(shape)) for shape, size in each.items()))
        for each in (record.xla_bytes, record.least_bytes)
    )
    found = Explanation(
        routes,
        2 * module.copied_bytes(),
        advice=(),
        xla_bytes=by_xla,
        stacks=(*record.stacks,),
        state=tuple(dict.fromkeys(record.state)),
        xla_work=(*record.xla_work,),
        remarks=tuple(dict.fromkeys(record.remarks)),
    )
    if by_xla:
        found = dataclasses.replace(found, fused_bytes=min(least, found.bytes_moved))
    is_donated = any(each.donated for each in jax.tree.leaves(lowered.args_info))
    advice = dict.fromkeys([*record.advice, *_advice(found, record, is_donated=is_donated)])
    explanation = dataclasses.replace(found, advice=tuple(advice))
    print(explanation)
    return explanation


def _advice(found: Explanation, record: Record, *, is_donated: bool) -> Iterator[str]:
    copies = f"XLA copies {_size(found.copied_bytes // 2)} around the kernels"
    has_copies = found.copied_bytes > _NOTABLE_COPIES * found.least_bytes
    if record.has_unmarked_optimizer:
        yield (
            "the optimizer is not one of jax_mta's, so XLA runs it leaf by leaf. Swap it, wrap it "
            "in jax_mta.fuse, or put @jax_mta.fuse on the step, under its jit."
        )
    elif not found.routes and not found.xla_bytes:
        yield "no jax_mta call and no update is left in this step. Are its results returned?"
    elif has_copies:
        yield (
            f"{copies}. Do not return or read the old parameters and state after the update. On a "
            "mesh, also return the new ones in the order in which the old ones were given."
            if is_donated
            else f"{copies}. Donate parameters and state to save that."
        )


def _shard_sizes(lowered: jax.stages.Lowered, compiled: jax.stages.Compiled) -> dict[Shape, int]:
    """For each shape among the arguments, how many of its elements one device has."""
    structure: Any
    arguments, structure = jax.tree.flatten(lowered.args_info)
    pairs = zip(arguments, structure.flatten_up_to(compiled.input_shardings), strict=True)
    sizes = [(x.shape, math.prod(split.shard_shape(x.shape))) for x, split in pairs if split]
    return dict(sorted(sizes, reverse=True))  # Among arrays of one shape, the smallest shard wins.


def _on_one_device(call: KernelCall, shards: dict[Shape, int]) -> KernelCall:
    if not (whole := sum(map(math.prod, call.unsplit_shapes))):
        return call
    own = sum(shards.get(shape, math.prod(shape)) for shape in call.unsplit_shapes)
    moved, least = (count * own // whole for count in (call.bytes_moved, call.least_bytes))
    return call._replace(bytes_moved=moved, least_bytes=least)


def _surviving(
    record: Record, lowered_text: str, compiled: collections.Counter[str]
) -> Iterator[KernelCall | ReferenceCall]:
    """Yields the recorded calls that still run. JAX and XLA drop dead ones and merge equals."""
    seen, kernels = set(), collections.defaultdict[str, list[KernelCall]](list)
    for call in record.calls:
        if isinstance(call, ReferenceCall):
            if call.scope is None or call.scope in lowered_text:
                yield call
        elif compiled[call.op] and (call.identity is None or call.identity not in seen):
            compiled[call.op] -= 1
            seen.add(call.identity)
            kernels[call.op].append(call)
            yield call
    # A function is lowered once, however often it is called or its loop is unrolled.
    for op, calls in kernels.items():
        yield from itertools.islice(itertools.cycle(calls), compiled[op])


def _route(function: str, op: str, reason: str | None, calls: Sequence[Any]) -> Route:
    paths = [name.path or reporting.UNNAMED for call in calls for name in call.names]
    if reason:
        return Route(function, op, reason, tuple(dict.fromkeys(paths)))
    tables = [BACKENDS[x.platform].tables(x.rows * len(x.names), x.pointers) for x in calls]
    return Route(
        function,
        op,
        None,
        tuple(paths),
        calls=len(calls),
        launches=sum(count for count, _ in tables),
        table_bytes=max(size for _, size in tables),
        bytes_moved=sum(call.bytes_moved for call in calls),
        least_bytes=sum(call.least_bytes for call in calls),
    )


def _table(routes: Sequence[Route]) -> list[str]:
    rows = [["function", "op", "route", "leaves", "calls", "launches", "table", "moved", "least"]]
    for route in routes:
        figures = [str(route.calls), str(route.launches), f"{round(route.table_bytes / 1024)}KB"]
        figures += [_size(route.bytes_moved), _size(route.least_bytes)]
        kind, figures = ("kernel", figures) if route.kernel else ("reference", [""] * len(figures))
        rows.append([route.function, route.op, kind, str(len(route.leaves)), *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<' if i < 3 else '>'}{width}}}" for i, width in enumerate(widths))
    return [line.format(*row).rstrip() for row in rows]


def _describe(stack: MatrixStack) -> str:
    shared = f", shared by {stack.devices} devices" * (stack.devices > 1)
    if not stack.form:
        leaves = reporting.in_brief(stack.leaves)
        return f"A stack of {stack.matrices} x {stack.shape} in {stack.dtype}{shared}: {leaves}."
    products = f"in full, as {stack.reason}" if stack.reason else "by halves"
    return (
        f"A stack of {stack.matrices} x {stack.shape}{shared}: {stack.form} iteration in "
        f"{stack.dtype}, with symmetric products {products}."
    )


def _first(names: Sequence[str], count: int) -> str:
    return ", ".join(names[:count]) + ", ..." * (len(names) > count)


def _size(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
