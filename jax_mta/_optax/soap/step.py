"""One step of SOAP: Adam in the eigenvectors of the gradient's statistics."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_mta._base.dtypes import HALF_DTYPES, math_dtype, safe_sqrt
from jax_mta._base.trees import PyTree
from jax_mta._optax import deferred
from jax_mta._optax.builtin.recipe import at_least_f32, bias_correction
from jax_mta._optax.formats import rounding
from jax_mta._optax.soap.leaves import Leaf, read, written
from jax_mta._optax.soap.matrices import Products, Stacker
from jax_mta._optax.soap.state import SOAPState, batch_axes_of, flattened


class Settings(NamedTuple):
    caller: str
    b1: Any
    b2: Any
    shampoo_beta: Any
    eps: Any
    correct_bias: bool
    precondition_frequency: Any
    products: Products
    batch_axes: PyTree


class Average(NamedTuple):
    """A moving average's scalars for one step."""

    keeps: Any
    takes: Any
    is_held: jax.Array
    threshold: jax.Array  # For a half type, in which rounding to the nearest can stall.

    def of(self, old: jax.Array, new: jax.Array) -> jax.Array:
        keeps, takes = (jnp.asarray(x, new.dtype) for x in (self.keeps, self.takes))
        return keeps * old.astype(new.dtype) + takes * new

    def stored(self, old: jax.Array, value: jax.Array) -> jax.Array:
        if old.dtype in HALF_DTYPES:
            value = rounding.round_at(old.dtype, self.threshold, value)
        return _unless(self.is_held, old, value)


def _unless(is_held: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    return jnp.where(is_held, old, _placed_like(old, new.astype(old.dtype)))


def _placed_like(old: jax.Array, new: jax.Array) -> jax.Array:
    wanted, placed = jax.typeof(old).sharding, jax.typeof(new).sharding
    if wanted.spec == placed.spec:
        return new
    # State that `init` has made outside of `set_mesh` names no mesh.
    return jax.sharding.reshard(
        new, placed.update(spec=wanted.spec) if wanted.mesh.empty else wanted
    )


@functools.partial(jax.jit, inline=True)
def _adam(
    first: Average, second: Average, eps: Any, factor: Any, grad: jax.Array, *olds: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    placed = _placed_like(olds[0], grad.astype(math_dtype([grad.dtype, olds[0].dtype])))
    mu, nu = first.of(olds[0], placed), second.of(olds[1], placed * placed)
    eps, factor = (jnp.asarray(x, mu.dtype) for x in (eps, factor))
    direction = jnp.where(first.is_held, 0, mu / (safe_sqrt(nu) + eps) * factor)
    return _placed_like(grad, direction), first.stored(olds[0], mu), second.stored(olds[1], nu)


@functools.partial(jax.jit, inline=True)
def _statistic(average: Average, old: jax.Array, gram: jax.Array) -> jax.Array:
    return average.stored(old, average.of(old, _placed_like(old, gram)))


_any_member = jax.custom_batching.custom_vmap(lambda flag: flag)
_any_member.def_vmap(
    lambda _, mapped, flag: (_any_member(flag.any(0) if mapped[0] else flag), False)
)


@jax.jit  # Traced once, so that equal eager steps have equal jaxprs, and compile once.
def _for_any(flag: jax.Array) -> jax.Array:
    """Under vmap, a branch on this stays a branch. On the flag itself, both sides would run."""
    return _any_member(flag)


def update(settings: Settings, updates: PyTree, state: SOAPState) -> tuple[PyTree, SOAPState]:
    flat = flattened(settings.caller, "updates", updates)
    batches = batch_axes_of(flat, settings.batch_axes)
    grads = flat.arrays()
    leaves = read(flat, grads, state, batches)
    # A guard around this will drop the results if one of these is set, so they spare it a copy.
    noted = [deferred.origin(grad).skips for grad in grads]
    skips = [x for x in next(iter(noted), ()) if all(id(x) in map(id, own) for own in noted)]
    skip = functools.reduce(jnp.logical_or, skips, jnp.zeros((), bool))
    stacked = Stacker(flat, list(map(len, batches)))
    step = functools.partial(_step, settings, stacked, jnp.asarray(state.count), skip)
    if any(map(deferred.is_mostly_set, skips)):
        leaves = jax.lax.cond(_for_any(~skip), step, _skipped, leaves)
    else:
        leaves = step(leaves)
    directions, new = written(flat, leaves, state, batches)
    for result, old in zip(jax.tree.leaves(new), jax.tree.leaves(state), strict=True):
        deferred.note_frozen(
            result, old, deferred.IdentityTuple(skips if result is not old else ())
        )
    for direction in directions:
        deferred.note_frozen(direction, None, deferred.IdentityTuple(skips))
    new = new._replace(count=optax.safe_increment(state.count))
    return jax.tree.unflatten(jax.tree.structure(updates), directions), new


def _skipped(leaves: list[Leaf]) -> list[Leaf]:
    return [leaf._replace(grad=jnp.zeros_like(leaf.grad)) for leaf in leaves]


def _step(
    settings: Settings, stacked: Stacker, count: jax.Array, skip: jax.Array, leaves: list[Leaf]
) -> list[Leaf]:
    """`count` is the number of earlier steps. Each result has its direction as `grad`."""
    is_first, products = count == 0, settings.products
    scalars = settings.b1, settings.b2, settings.shampoo_beta, settings.eps
    b1, b2, beta, eps = map(at_least_f32, scalars)
    threshold = rounding.threshold(count)
    with jax.numpy_dtype_promotion("standard"):
        first, second = (Average(b, 1 - b, is_first | skip, threshold) for b in (b1, b2))
        third = Average(
            jnp.where(beta < 0, b2, beta), jnp.where(beta < 0, 1 - b2, 1 - beta), skip, threshold
        )
        steps, factor = jnp.maximum(count, 1), 1.0
        if settings.correct_bias:
            factor = jnp.sqrt(bias_correction(b2, steps)) / bias_correction(b1, steps)
        is_due = (count % settings.precondition_frequency == 0) & ~skip

    rotating = [index for index, leaf in enumerate(leaves) if leaf.bases]
    projected = stacked(
        products.projected, {(i,): (leaves[i].grad, leaves[i].bases) for i in rotating}
    )
    new = []
    for index, leaf in enumerate(leaves):
        grad, grams = projected.get((index,), (leaf.grad, {}))
        direction, mu, nu = _adam(first, second, eps, factor, grad, leaf.mu, leaf.nu)
        statistics = {axis: _statistic(third, leaf.statistics[axis], grams[axis]) for axis in grams}
        new.append(Leaf(direction, mu, nu, statistics, leaf.bases))
    restored = stacked(products.restored, {(i,): (new[i].grad, new[i].bases) for i in rotating})
    if rotating:
        refresh = functools.partial(_refresh, products, stacked, is_first, is_due, new)
        changing = {i: (new[i].mu, new[i].nu, new[i].bases) for i in rotating}
        changed = jax.lax.cond(_for_any(is_due), refresh, dict, changing)
        for index, (mu, nu, bases) in changed.items():
            new[index] = Leaf(restored[index,], mu, nu, new[index].statistics, bases)
    return [
        x._replace(grad=x.grad.astype(old.grad.dtype)) for x, old in zip(new, leaves, strict=True)
    ]


def _refresh(
    products: Products,
    stacked: Stacker,
    is_first: jax.Array,
    is_due: jax.Array,
    leaves: Sequence[Leaf],
    olds: dict[int, tuple],
) -> dict[int, tuple]:
    """Takes and returns the moments and the bases. Equal sides share a stack, whatever the axis."""
    sides = {
        (index, axis): (leaves[index].statistics[axis], q)
        for index, (*_, bases) in olds.items()
        for axis, q in bases.items()
    }
    refreshed = stacked(functools.partial(products.refreshed, is_first, _for_any(is_first)), sides)
    arguments = {
        (index,): (
            *own,
            {axis: refreshed[index, axis][0] for axis in own[2]},
            {axis: refreshed[index, axis][1] for axis in own[2]},
        )
        for index, own in olds.items()
    }
    moments = stacked(products.realigned, arguments)
    results = {index: (*moments[index,], arguments[index,][3]) for index in olds}
    return jax.tree.map(functools.partial(_unless, ~is_due), olds, results)
