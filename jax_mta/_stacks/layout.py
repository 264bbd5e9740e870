"""Where a call's arrays have their matrices, as plain data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jax_mta._base.sharding import Shape

T = TypeVar("T")


class Form(NamedTuple):
    """One member of an array's batch. The function gets an axis for each group of its axes."""

    sizes: Shape
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def plain(cls, sizes: Shape) -> Self:
        return cls(sizes, tuple((axis,) for axis in range(len(sizes))))

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        return cls(tuple(fields[0]), tuple(map(tuple, fields[1])))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in self.groups)

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(axis for group in self.groups for axis in group)

    def transposed(self) -> Self:
        return self._replace(groups=self.groups[::-1])

    def arranged(self, array: jax.Array) -> jax.Array:
        """The array with the function's axes, which no Explicit mesh splits."""
        rank, placed = array.ndim - len(self.sizes), jax.typeof(array).sharding
        if any(placed.spec[rank:]):
            spec = PartitionSpec(*placed.spec[:rank])
            array = jax.sharding.reshard(array, placed.update(spec=spec))
        order = [*range(rank), *(rank + axis for axis in self.order)]
        return array.transpose(order).reshape(*array.shape[:rank], *self.shape)

    def restored(self, array: jax.Array, like: jax.core.ShapedArray) -> jax.Array:
        """The inverse of `arranged`."""
        rank = array.ndim - len(self.groups)
        array = array.reshape(*array.shape[:rank], *(self.sizes[axis] for axis in self.order))
        array = array.transpose([*range(rank), *(rank + np.argsort(self.order))])
        is_split = any(like.sharding.spec)
        return jax.sharding.reshard(array, like.sharding) if is_split else array


class Item(NamedTuple):
    """One leaf's arrays. They all start with the same axes, which number its matrices."""

    batch_rank: int
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    lead: int = 0  # The input whose sharding decides which devices share the work.

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        inputs, outputs = (tuple(map(Form.from_json, forms)) for forms in fields[1:3])
        return cls(fields[0], inputs, outputs, fields[3])

    @property
    def forms(self) -> tuple[Form, ...]:
        return *self.inputs, *self.outputs

    def partner(self, form: Form) -> int | None:
        """The input that an output of this form is split like."""
        choices = self.lead, *range(len(self.inputs))
        return next((i for i in choices if self.inputs[i].sizes == form.sizes), None)

    def transposed(self) -> Self:
        inputs, outputs = (tuple(map(Form.transposed, x)) for x in (self.inputs, self.outputs))
        return self._replace(inputs=inputs, outputs=outputs)


class Layout(NamedTuple):
    """A call's operands are those that all matrices share, and then each item's inputs."""

    shared: int
    items: tuple[Item, ...]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        shared, items = fields
        return cls(shared, tuple(map(Item.from_json, items)))

    def inputs(self, operands: Sequence[T]) -> list[Sequence[T]]:
        return _in_equal_parts(operands[self.shared :], len(self.items[0].inputs), len(self.items))

    def outputs(self, results: Sequence[T]) -> list[Sequence[T]]:
        return _in_equal_parts(results, len(self.items[0].outputs), len(self.items))

    def batches(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Each item's, from the operands' shapes."""
        pairs = zip(self.items, self.inputs(shapes), strict=True)
        return [tuple(own[0][: item.batch_rank]) for item, own in pairs]


def _in_equal_parts(values: Sequence[T], size: int, count: int) -> list[Sequence[T]]:
    return [values[size * part : size * (part + 1)] for part in range(count)]
