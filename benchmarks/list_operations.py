"""Every list operation, as a step from a donated tree `x` and an operand `y`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_mta import foreach
from jax_mta._foreach.table import UNARY

OfTrees = Callable[[Any, Any], Any]


class ListOperation(NamedTuple):
    passes: int
    ours: OfTrees
    by_leaf: OfTrees  # The same through jax.tree.map.


def _mapped(passes: int, ours: OfTrees, of_leaves: OfTrees) -> ListOperation:
    return ListOperation(passes, ours, functools.partial(jax.tree.map, of_leaves))


def _unary(name: str, of_leaf: Callable[[Any], Any], passes: int = 2) -> ListOperation:
    return _mapped(passes, lambda x, y: getattr(foreach, name)(y), lambda x, y: of_leaf(y))


def _over_all(of_leaf: Callable[[Any], Any], tree: Any) -> jax.Array:
    return jnp.stack([of_leaf(leaf) for leaf in jax.tree.leaves(tree)])


def _all_finite(tree: Any) -> jax.Array:
    return _over_all(lambda leaf: jnp.isfinite(leaf).all(), tree).all()


_BINARY: dict[str, Any] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "pow": jnp.power,
}

LIST_OPERATIONS = {
    "copy": _unary("copy", jnp.copy),
    "zeros_like": _unary("zeros_like", jnp.zeros_like, passes=1),
    **{name: _mapped(3, getattr(foreach, name), of) for name, of in _BINARY.items()},
    "lerp": _mapped(3, lambda x, y: foreach.lerp(x, y, 0.01), lambda x, y: x + 0.01 * (y - x)),
    "addcmul": _mapped(3, lambda x, y: foreach.addcmul(x, y, y), lambda x, y: x + y * y),
    "addcdiv": _mapped(3, lambda x, y: foreach.addcdiv(x, y, y), lambda x, y: x + y / y),
    **{name: _unary(name, operation.formula) for name, operation in UNARY.items()},
    "norm": _unary("norm", lambda leaf: jnp.linalg.norm(leaf.ravel()), passes=1),
    "max": _unary("max", jnp.max, passes=1),
    "global_norm": ListOperation(
        1, lambda x, y: foreach.global_norm(y), lambda x, y: optax.tree.norm(y)
    ),
    "global_max": ListOperation(
        1, lambda x, y: foreach.global_max(y), lambda x, y: _over_all(jnp.max, y).max()
    ),
    "all_finite": ListOperation(1, lambda x, y: foreach.all_finite(y), lambda x, y: _all_finite(y)),
    "unscale_and_check": ListOperation(
        2,
        lambda x, y: foreach.unscale_and_check(y, 8.0),
        lambda x, y: (optax.tree.scale(1 / 8, y), _all_finite(y)),
    ),
}
