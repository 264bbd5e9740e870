"""Tells products and factorizations from other work, and whether they gain from a stack."""

import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_mta._fuse.steps.equations import Kind, kind_of, shape_of, size_of
from jax_mta._ir import jaxprs
from jax_mta._ir.operations import FACTORIZATIONS
from jax_mta._stacks import plan

# In microseconds on a current GPU: a launch, a byte of a copy, and what a stack saves of an
# operation, as single products leave a tenth of the GPU idle. Only their ratios matter.
_LAUNCH, _BYTE, _OPERATION = 3, 2 / 3e6, 0.1 / 4e8
_UNKNOWN_TRIPS = 5
_LAUNCHES_OF_A_FACTORIZATION = 10


def long_axes(atom: jaxprs.Atom) -> int:
    return sum(size != 1 for size in shape_of(atom))


def has_matrix(eqn: JaxprEqn) -> bool:
    return any(long_axes(atom) > 1 for atom in eqn.invars)


class Product(NamedTuple):
    """Or a factorization."""

    eqn: JaxprEqn
    trips: int  # How often it runs.

    @property
    def is_batched(self) -> bool:
        return any(long_axes(atom) > 2 for atom in self.eqn.invars)

    def saving(self) -> float:
        if self.eqn.primitive.name != "dot_general":
            return self.trips * _LAUNCHES_OF_A_FACTORIZATION * _LAUNCH
        shape, (summed, _) = shape_of(self.eqn.invars[0]), self.eqn.params["dimension_numbers"][0]
        operations = 2 * size_of(self.eqn.outvars[0]) * math.prod(shape[axis] for axis in summed)
        return self.trips * (_LAUNCH + _OPERATION * operations * (not self.is_batched))


_products: weakref.WeakKeyDictionary[Jaxpr, list[Product]] = weakref.WeakKeyDictionary()


def products_in(eqn: JaxprEqn) -> Iterator[Product]:
    name = eqn.primitive.name
    if name == "dot_general" or name in FACTORIZATIONS:
        yield from [Product(eqn, 1)] * (has_matrix(eqn) and kind_of(eqn) is Kind.OTHER)
        return
    trips = _UNKNOWN_TRIPS if name == "while" else eqn.params["length"] if name == "scan" else 1
    for body in jaxprs_in_params(eqn.params):
        if body not in _products:
            _products[body] = [each for inner in body.eqns for each in products_in(inner)]
        yield from (Product(each.eqn, each.trips * trips) for each in _products[body])


def reason_not_to_stack(function: Jaxpr, shared: int, *, is_on_a_mesh: bool) -> str | None:
    """The function takes the `shared` operands first."""
    products = [each for eqn in function.eqns for each in products_in(eqn)]
    moved = jaxprs.avals(function.invars[shared:], function.outvars)
    if 2 * max(each.size for each in moved) > plan.MAX_STACK_ELEMENTS:
        return "each leaf is too large to share a stack"
    # The batch may be split by expert or by member, and a stack would gather it.
    if is_on_a_mesh and any(each.is_batched for each in products):
        return "each leaf holds several matrices, which the mesh may divide already"
    copies = _BYTE * sum(each.size * each.dtype.itemsize for each in moved)
    if copies > sum(each.saving() for each in products):
        return "copying the leaves into a stack would take longer than it saves"
    return None


def is_like_newton_schulz(function: Jaxpr) -> bool:
    products = [each for eqn in function.eqns for each in products_in(eqn)]
    taken, given = (
        [
            sorted(n for n in shape_of(x) if n != 1)
            for x in atoms
            if long_axes(x) > 1 and size_of(x) > 64
        ]
        for atoms in (function.invars, function.outvars)
    )
    has_only_products = all(each.eqn.primitive.name == "dot_general" for each in products)
    is_long = sum(each.trips for each in products) >= 6
    return has_only_products and is_long and len(taken) == 1 and taken == given
