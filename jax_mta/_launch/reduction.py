"""Sums and maxima over many leaves: of all of them together, or of each."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jax_mta._base import reporting, sharding
from jax_mta._base.dtypes import abs_square, math_dtype, safe_sqrt, widen
from jax_mta._base.eligibility import reference_reason
from jax_mta._launch import primitive
from jax_mta._launch.custom_call import Operand, Target, launch
from jax_mta._launch.dataflow.bypass import before_upcast
from jax_mta._launch.dataflow.values import buffer_of
from jax_mta._launch.partitioning.call import SplitCall, Totals
from jax_mta._launch.sums import Grouping, Sums, over_mesh

# Up to here XLA adds the chunks' sums, inside whatever reads the total, which saves a launch.
MAX_CHUNKS_LEFT_TO_XLA = 16


class ReductionOp(NamedTuple):
    """The Python side of a functor in ffi/ops."""

    name: str
    terms: tuple[Callable[[jax.Array], jax.Array], ...]  # One for each sum.
    is_max: bool = False
    root: bool = False  # Whether a leaf's own result is `norm_from` of its sums.
    flags: int = 0

    def combine(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return (jnp.maximum if self.is_max else jnp.add)(a, b)


def shrinkage(dtype: DTypeLike) -> float:
    """The factor that keeps the second sum of squares from overflow. See ffi/ops/sum_squares.h."""
    return 2.0 ** (-3 * jnp.finfo(dtype).maxexp // 4)


def norm_from(squares: jax.Array, shrunk_squares: jax.Array) -> jax.Array:
    """The root of the first sum of squares, or where that has overflowed, from the second."""
    overflowed = jnp.isinf(squares)
    root = safe_sqrt(jnp.where(overflowed, shrunk_squares, squares))
    return jnp.where(overflowed, root * (1 / shrinkage(root.dtype)), root)


def _shrunk_square(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return _shrunk_square(x.real) + _shrunk_square(x.imag)
    # XLA would turn (x * c) * (x * c) into (x * x) * (c * c), which is infinity times zero. It
    # looks through `abs` to do so, but not through a maximum.
    shrunk = x * shrinkage(x.dtype)
    size = jnp.maximum(shrunk, -shrunk)
    return size * size


SUM_SQUARES = ReductionOp("sum_squares", (abs_square, _shrunk_square), root=True)
SUM_ABS = ReductionOp("sum_abs", (jnp.abs,))
MAX = ReductionOp("max", (jnp.positive,), is_max=True)
MAX_ABS = ReductionOp("max", (jnp.abs,), is_max=True, flags=1)


class Reduced(NamedTuple):
    array: jax.Array
    sharding: NamedSharding | None
    name: reporting.Name


class _ReducedSpec(NamedTuple):
    dtype: DTypeLike  # Of the leaf's own result.
    sharding: NamedSharding | None
    name: reporting.Name


@dataclasses.dataclass(frozen=True)
class ReductionCall:
    op: ReductionOp
    math: np.dtype
    leaves: tuple[_ReducedSpec, ...]
    # The op's sums that are wanted, each over all leaves. None asks for each leaf's own result.
    sums: tuple[int, ...] | None
    batch_rank: int = 0

    scalar_count = 0

    def __repr__(self) -> str:
        return f"{self.name}[{len(self.leaves)} leaves, {self.math}]"

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def needs_x64(self) -> bool:
        return self.math == np.float64

    def result_avals(self, avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        if self.sums is not None:
            return [sharding.reduced(avals, self.batch_rank, self.math)] * len(self.sums)
        pairs = zip(avals, self.leaves, strict=True)
        return [sharding.reduced([aval], self.batch_rank, leaf.dtype) for aval, leaf in pairs]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        def fold(term: int) -> Iterator[jax.Array]:
            for array in arrays:
                terms = self.op.terms[term](widen(array, self.math))
                axes = range(self.batch_rank, terms.ndim)
                is_max = self.op.is_max and terms.size != 0  # The norm of nothing is 0.
                yield (jnp.max if is_max else jnp.sum)(terms, tuple(axes))

        if self.sums is None:
            return list(map(self._finish, self.leaves, *map(fold, range(len(self.op.terms)))))
        return [functools.reduce(self.op.combine, fold(term)) for term in self.sums]

    def _finish(self, leaf: _ReducedSpec, *sums: jax.Array) -> jax.Array:
        return (norm_from(*sums) if self.op.root else sums[0]).astype(leaf.dtype)

    def pruned(self, used_results: Sequence[bool]) -> tuple[Self, list[bool]]:
        if self.sums is None:
            leaves = tuple(itertools.compress(self.leaves, used_results))
            return dataclasses.replace(self, leaves=leaves), list(used_results)
        sums = tuple(itertools.compress(self.sums, used_results))
        return dataclasses.replace(self, sums=sums), [True] * len(self.leaves)

    def batched(self, *, mapped_scalars: bool) -> Self:
        return dataclasses.replace(self, batch_rank=self.batch_rank + 1)

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[ir.Value]:
        # The kernel takes all its sums, wanted or not. So a finite check, a clip and a logged norm
        # make the same call, and XLA keeps one of them.
        rank, total = self.batch_rank, self.sums is not None
        pairs = zip(operands, self.leaves, strict=True)
        specs = [sharding.spec_of(operand.aval, leaf.sharding) for operand, leaf in pairs]
        splits = [target.split_axes(spec, rank) for spec in specs]
        grouping = Grouping.PER_LEAF if any(splits) else Grouping.TOTAL if total else Grouping.APART

        chunk, terms = target.backend.native.REDUCTION_CHUNK, len(self.op.terms)
        attributes, maxima = {"flags": [self.op.flags] * len(operands)}, terms * self.op.is_max

        def results_from(sums: jax.Array) -> list[jax.Array]:
            if self.sums is not None:
                return [sums[..., 0, term] for term in self.sums]
            by_leaf = ([sums[..., i, term] for term in range(terms)] for i in range(len(operands)))
            return [self._finish(x, *own) for x, own in zip(self.leaves, by_leaf, strict=True)]

        def on_whole_leaves(*arrays: jax.Array) -> list[jax.Array]:
            totals = Totals(terms, maxima, self.math.name, chunk, per_leaf=not total)
            numbers = list(range(len(arrays)))
            call = SplitCall(self.name, rank, attributes, numbers, numbers, totals=totals)
            sums, done = call.launch(target, arrays)
            return [*results_from(sums), done]

        def on_shard(*local: jax.Array) -> list[jax.Array]:
            batch, apart = local[0].shape[:rank], self.leaves if grouping == Grouping.APART else ()
            wanted = Sums(terms, self.math, grouping, chunk, local)
            is_small = wanted.chunks(math.prod(batch)) <= MAX_CHUNKS_LEFT_TO_XLA
            if grouping == Grouping.TOTAL and is_small:
                wanted = wanted._replace(grouping=Grouping.PARTIAL)
            results = [jax.ShapeDtypeStruct(batch, leaf.dtype) for leaf in apart]
            *values, done = launch(self.name, local, results, attributes, rank, wanted)
            if apart:
                return [*values, done]
            if wanted.grouping == Grouping.PARTIAL:
                values = [_fold_pairwise(self.op, values[0])]
            return [*results_from(over_mesh(values[0], splits, maxima, total=total)), done]

        out_specs = [aval.sharding.spec for aval in self.result_avals([x.aval for x in operands])]
        operands = list(map(before_upcast, operands))
        self._report(target, operands)
        function = on_whole_leaves if target.is_split_by_xla else on_shard
        return target.emit(function, operands, specs, out_specs)

    def _report(self, target: Target, operands: Sequence[Operand]) -> None:
        platform = target.backend.platform
        reporting.log_kernel(self.name, platform, len(self.leaves), calls=1)
        if record := reporting.record():
            names, pairs = [x.name for x in self.leaves], zip(operands, self.leaves, strict=True)
            size = sum(target.shard_bytes(operand.aval, leaf.sharding) for operand, leaf in pairs)
            arrays = tuple(hash(buffer_of(operand.value)) for operand in operands)
            identity = self.op, self.math, self.sums is None, arrays
            call = reporting.KernelCall(self.name, platform, names, 1, size, size, identity)
            record.calls.append(call._replace(unsplit_shapes=target.unsplit_shapes(operands)))


def _fold_pairwise(op: ReductionOp, sums: jax.Array) -> jax.Array:
    """Folds the chunks' axis without a `reduce`, which would be a kernel of its own."""
    if (chunks := sums.shape[-2]) == 1:
        return sums
    halves = sums[..., : chunks // 2, :], sums[..., chunks // 2 :, :]
    return op.combine(*(_fold_pairwise(op, half) for half in halves))


def _run(
    op: ReductionOp,
    sources: Sequence[Reduced],
    dtypes: list[np.dtype],
    sums: tuple[int, ...] | None,
) -> Iterator[tuple[list[int], list[jax.Array]]]:
    """Yields the positions of the sources in each call, and its results."""
    groups, specs = collections.defaultdict(list), []
    for position, (source, dtype) in enumerate(zip(sources, dtypes, strict=True)):
        mesh = source.sharding.mesh if source.sharding else None
        reason = reference_reason([jax.typeof(source.array)])
        groups[math_dtype([dtype]), reason, mesh].append(position)
        specs.append(_ReducedSpec(dtype, source.sharding, source.name))
    for (wide, reason, _), members in groups.items():
        leaves = tuple(specs[i] for i in members)
        arrays = [sources[i].array for i in members]
        yield members, primitive.run(ReductionCall(op, wide, leaves, sums), arrays, reason)


def over_all(op: ReductionOp, sources: Sequence[Reduced]) -> list[jax.Array]:
    """Each of the op's sums, in f32 or, if any leaf needs it, f64. With no elements they are 0."""
    math = math_dtype(source.array.dtype for source in sources)
    sources = [source for source in sources if source.array.size != 0]
    if not sources:
        return [jnp.zeros((), math)] * len(op.terms)
    calls = _run(op, sources, [math] * len(sources), tuple(range(len(op.terms))))
    by_sum = zip(*(sums for _, sums in calls), strict=True)
    return [functools.reduce(op.combine, parts) for parts in by_sum]


def over_rows(table: jax.Array, rows: Sequence[int]) -> list[jax.Array]:
    """Adds up these rows of a table that has each leaf's sums."""
    if list(rows) != list(range(len(table))):
        table = table[np.array(rows)]
    return [jnp.sum(table[:, term]) for term in range(table.shape[1])]


def of_each(op: ReductionOp, sources: Sequence[Reduced], dtypes: list[np.dtype]) -> list[jax.Array]:
    """Each leaf's own result, in its entry of `dtypes`."""
    results: dict[int, jax.Array] = {}
    for positions, values in _run(op, sources, dtypes, sums=None):
        results.update(zip(positions, values, strict=True))
    return [results[position] for position in range(len(sources))]
