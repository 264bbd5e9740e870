"""Views each shape as a stack of matrices, so that its sums and broadcasts are of rows or columns.

As with batches, any view gives the right values. What does not fit it is done on smaller arrays,
or by XLA.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jax_mta._base.sharding import Shape
from jax_mta._base.slots import Access
from jax_mta._fuse.batches import without_trailing_ones
from jax_mta._ir import jaxprs
from jax_mta._ir.operations import OPERATIONS

AxisSet = frozenset[int]  # Only axes with more than one element count.


def long_axes(shape: Shape, axes: Iterable[int]) -> AxisSet:
    return frozenset(axis for axis in axes if shape[axis] > 1)


class View(NamedTuple):
    """The axes before `rows` number the matrices. The first `batch_rank` may be a batch's."""

    shape: Shape
    batch_rank: int
    rows: int
    columns: int

    def axes(self, access: int) -> list[int]:
        """Those that an array with this access lacks."""
        bounds = itertools.pairwise((0, self.rows, self.columns, len(self.shape)))
        parts = zip((Access.MATRIX, Access.ROW, Access.COLUMN), bounds, strict=True)
        return [axis for bit, bound in parts if not access & bit for axis in range(*bound)]

    def shape_of(self, access: int) -> Shape:
        lacking = self.axes(access)
        return tuple(1 if axis in lacking else size for axis, size in enumerate(self.shape))

    def size(self, access: int) -> int:
        return math.prod(self.shape_of(access))

    def lacks(self, access: int) -> AxisSet:
        return long_axes(self.shape, self.axes(access))

    def access(self, lacking: AxisSet, *, is_a_sum: bool) -> int:
        """The one that lacks most of these axes, and no others. It is FULL if there is none."""
        choices: Iterable[int] = (Access.ROW_SUMS, Access.COLUMN_SUMS)
        if not is_a_sum:
            choices = range(Access.MATRIX if self.batch_rank else 1, Access.FULL)
        if min(lacking, default=0) < self.batch_rank:
            choices = ()
        fitting = (each for each in choices if self.lacks(each) <= lacking)
        return min([Access.FULL, *reversed([*fitting])], key=self.size)


class Use(NamedTuple):
    lacking: AxisSet
    is_a_sum: bool


class Views:
    """Only if it `knows_shards` can a kernel be sure that it has whole rows."""

    def __init__(
        self, jaxpr: Jaxpr, batch_shapes: Collection[Shape], *, knows_shards: bool
    ) -> None:
        self.knows_shards = knows_shards
        self._batch_shapes, self._chosen = batch_shapes, dict[Shape, View | None]()
        self._uses = collections.defaultdict[Shape, set[Use]](set)
        for shape, use in (each for eqn in jaxprs.all_eqns(jaxpr) for each in _uses(eqn)):
            kept = tuple(1 if axis in use.lacking else size for axis, size in enumerate(shape))
            if use.lacking and without_trailing_ones(kept) not in ((), *batch_shapes):
                self._uses[shape].add(use)

    def __bool__(self) -> bool:
        return bool(self._uses)

    def of(self, shape: Shape, use: Use) -> View | None:
        """`use` decides for a shape that the jaxpr does not have."""
        if shape not in self._chosen:
            self._uses[shape].add(use)
            self._chosen[shape] = self._best(shape)
        return self._chosen[shape]

    def has_column_sums(self, view: View) -> bool:
        sums = (use.lacking for use in self._uses[view.shape] if use.is_a_sum)
        return any(view.access(x, is_a_sum=True) == Access.COLUMN_SUMS for x in sums)

    def _best(self, shape: Shape) -> View | None:
        rank = max((len(x) for x in self._batch_shapes if shape[: len(x)] == x), default=0)
        views = (
            View(shape, rank, *starts)
            for starts in itertools.combinations(range(rank, len(shape)), 2)
            if min(math.prod(shape[slice(*starts)]), math.prod(shape[starts[1] :])) > 1
        )

        def elements_left(view: View) -> int:
            found = ((x, view.access(x.lacking, is_a_sum=x.is_a_sum)) for x in self._uses[shape])
            return sum(view.size(own) for use, own in found if view.lacks(own) != use.lacking)

        return min(views, key=elements_left, default=None)


def summed_axes(eqn: JaxprEqn) -> Collection[int] | None:
    """Those of a reduction, or of an inner product whose factors have their axes alike."""
    if eqn.primitive.name != "dot_general":
        return eqn.params.get("axes") if eqn.primitive.name.startswith("reduce_") else None
    left, right = jaxprs.avals(eqn.invars)
    contracted, batched = ([tuple(x) for x in pair] for pair in eqn.params["dimension_numbers"])
    others = tuple(axis for axis in range(left.ndim) if axis not in contracted[0])
    is_aligned = contracted[0] == contracted[1] and batched == [others] * 2
    return contracted[0] if is_aligned and left.shape == right.shape else None


def lacking_axes(operand: Shape, result: Shape, places: Iterable[int]) -> AxisSet:
    """Those of a broadcast, which puts the operand's axes in these places."""
    kept = {place for place, size in zip(places, operand, strict=True) if size > 1}
    return long_axes(result, set(range(len(result))) - kept)


def _uses(eqn: JaxprEqn) -> Iterator[tuple[Shape, Use]]:
    shapes, name = [getattr(x.aval, "shape", ()) for x in eqn.invars], eqn.primitive.name
    if (axes := summed_axes(eqn)) is not None:
        yield shapes[0], Use(long_axes(shapes[0], axes), is_a_sum=True)
    elif name == "broadcast_in_dim" or name in OPERATIONS:
        result = jaxprs.avals(eqn.outvars)[0].shape
        places = eqn.params.get("broadcast_dimensions", range(len(result)))
        for shape in (shape for shape in shapes if shape not in ((), result)):
            yield result, Use(lacking_axes(shape, result, places), is_a_sum=False)
