"""SOAP's products and factorizations, as functions of one leaf, which run on stacks."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike

from jax_mta._base.dtypes import math_dtype
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax.matrices.dimensions import Dimensions
from jax_mta._optax.matrices.mapping import Arguments, mapped
from jax_mta._optax.soap import products
from jax_mta._stacks.layout import Form
from jax_mta._stacks.qr import normalized

ByAxis = dict[int, jax.Array]  # For each axis of a matrix that has a preconditioner.


class Products(NamedTuple):
    precision: PrecisionLike

    def _contract(self, x: jax.Array, y: jax.Array, axes: products.Axes) -> jax.Array:
        return products.contract(x, y, axes, self.precision)

    def rotated(self, x: jax.Array, bases: ByAxis, *, back: bool = False) -> jax.Array:
        for axis, q in bases.items():
            if axis == 0:  # Either order gives the value. This one needs no transpose after it.
                x = self._contract(q, x, ((int(back),), (0,)))
            else:
                x = jnp.moveaxis(self._contract(x, q, ((axis,), (int(back),))), -1, axis)
        return x

    def projected(self, grad: jax.Array, bases: ByAxis) -> tuple[jax.Array, ByAxis]:
        """The gradient in the bases, and its Gram matrix along each of their axes."""
        others = {axis: tuple(x for x in range(grad.ndim) if x != axis) for axis in bases}
        grad = grad.astype(math_dtype([grad.dtype, *(q.dtype for q in bases.values())]))
        grams = {axis: self._contract(grad, grad, (own, own)) for axis, own in others.items()}
        return self.rotated(grad, bases), grams

    def restored(self, direction: jax.Array, bases: ByAxis) -> jax.Array:
        return self.rotated(direction, bases, back=True)

    def refreshed(
        self, is_first: jax.Array, may_be_first: jax.Array, statistic: jax.Array, q: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The new basis, and the old place of each of its columns.

        The first one is exact, and each later one is a step of the power iteration. Under vmap,
        `may_be_first` says whether any member is at its first step.
        """
        if len(q) == 1:
            return jnp.ones_like(q), jnp.zeros_like(q, np.int32)[0]
        product = self._contract(statistic, q, ((1,), (0,)))
        order = jnp.argsort(-jnp.sum(q.astype(product.dtype) * product, 0)).astype(np.int32)

        def started(later: jax.Array) -> jax.Array:
            return jnp.where(is_first, _eigenvectors(statistic.astype(later.dtype)), later)

        later = jnp.linalg.qr(_permuted(product, order, 1)).Q
        return jax.lax.cond(may_be_first, started, lambda later: later, later), order

    def realigned(
        self, mu: jax.Array, nu: jax.Array, olds: ByAxis, news: ByAxis, orders: ByAxis
    ) -> tuple[jax.Array, jax.Array]:
        """The moments in the new bases. Squares cannot be rotated, so they follow the order."""
        for axis, order in orders.items():
            nu = _permuted(nu, order, axis)
        return self.rotated(self.restored(mu, olds), news), nu


def _permuted(array: jax.Array, order: jax.Array, axis: int) -> jax.Array:
    return jnp.take(array, order, axis, mode="clip")


def _eigenvectors(statistic: jax.Array) -> jax.Array:
    """In falling order. They do not depend on the scale, which could overflow the solver."""
    return jnp.linalg.eigh(normalized(statistic, None))[1][:, ::-1]


class Stacker(NamedTuple):
    """Maps a function over leaves whose arrays start with the axes that number their matrices."""

    flat: FlatTree
    batch_ranks: Sequence[int]

    def __call__(
        self, function: Callable[..., PyTree], arguments: Mapping[Any, tuple]
    ) -> dict[tuple[int, ...], PyTree]:
        """Each key starts with the number of a leaf."""
        names, keys, leaves = self.flat.names(), list(arguments), []
        for (index, *_), own in arguments.items():
            (arrays, structure), rank = jax.tree.flatten(own), self.batch_ranks[index]
            forms = tuple(Form.plain(array.shape[rank:]) for array in arrays)
            axes = Dimensions(tuple(range(rank)), (), ())
            leaves.append(Arguments(arrays, forms, structure, axes, names[index]))
        on_one = functools.partial(_on_one, function)
        results = mapped(on_one, leaves, lambda number: self.flat.naming(keys[number][0]))
        return dict(zip(keys, results, strict=True))


def _on_one(function: Callable[..., PyTree], structure: Hashable, *arrays: jax.Array) -> PyTree:
    return function(*jax.tree.unflatten(structure, arrays))
