"""Reads Optax's dimension numbers, which say where a leaf has its matrices."""

import operator
from typing import NamedTuple, Self

import numpy as np
from optax.contrib import MuonDimensionNumbers

from jax_mta._base.sharding import Shape
from jax_mta._base.trees import FlatTree, PyTree, nodes_of
from jax_mta._stacks.layout import Form


def _is_leaf(node: object) -> bool:
    return node is None or isinstance(node, MuonDimensionNumbers)


def spread(flat: FlatTree, role: str, numbers: PyTree) -> list[MuonDimensionNumbers | None]:
    """Each leaf's, from a prefix of the tree, or from a function of the tree that gives one."""
    # A tree can be callable too, as an Equinox model is.
    if callable(numbers) and not nodes_of(numbers, MuonDimensionNumbers):
        numbers = numbers(flat.tree)
    found = flat.spread(role, numbers, _is_leaf)
    for index, each in enumerate(found):
        if not _is_leaf(each):
            raise TypeError(
                f"{flat.describe(index)} has {each!r} in {role}, which takes only "
                "optax.contrib.MuonDimensionNumbers and None"
            )
    return found


class Dimensions(NamedTuple):
    """A leaf's axes by their roles, each counted from 0."""

    batch: tuple[int, ...]
    reduction: tuple[int, ...]
    output: tuple[int, ...]

    @classmethod
    def of(cls, numbers: MuonDimensionNumbers | None, shape: Shape) -> Self:
        if len(shape) < 2 or (numbers is None and len(shape) > 2):
            needs = "dimension numbers" if len(shape) > 2 else "at least two axes"
            raise ValueError(f"work on matrices needs {needs}, and its shape is {shape}")
        reduction, output = (
            tuple(operator.index(axis) % len(shape) for axis in np.ravel(axes).tolist())
            for axes in numbers or MuonDimensionNumbers()
        )
        if len({*reduction, *output}) < len(reduction + output):
            raise ValueError(f"{numbers} names an axis of the shape {shape} twice")
        batch = tuple(axis for axis in range(len(shape)) if axis not in reduction + output)
        return cls(batch, reduction, output)

    def fans(self, shape: Shape) -> tuple[int, int]:
        """The sizes of a matrix's input and output."""
        fan_in, fan_out = self.form(shape).shape
        return fan_in, fan_out

    def as_in_muon(self) -> "Dimensions":
        """As in Optax, the numbers of a leaf with two axes count only for its fans."""
        return Dimensions((), (0,), (1,)) if sum(map(len, self)) == 2 else self

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(range(len(self.batch)))

    def form(self, shape: Shape) -> Form:
        """For the leaf once its batch axes have been moved to the front."""
        others = sorted(self.reduction + self.output)
        groups = (tuple(map(others.index, x)) for x in (self.reduction, self.output))
        return Form(tuple(shape[axis] for axis in others), tuple(groups))
