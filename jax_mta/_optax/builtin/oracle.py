"""Asks Optax's own optimizer for the layout of its state and the dtypes of its results.

It traces that optimizer on one scalar leaf, and remembers the answer for all hyperparameters of
the same types.
"""

import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from jax_mta._base.dtypes import ResultType
from jax_mta._optax.builtin.layout import Layout, labelled, read

T = TypeVar("T")
Factory = Callable[..., optax.GradientTransformationExtraArgs]

_answers: dict[Hashable, Any] = {}


class Scheduled(NamedTuple):
    """Stands in for a schedule that has been evaluated."""

    value: ArrayLike

    def __call__(self, count: jax.Array) -> ArrayLike:
        return self.value


def _kind(value: object) -> Hashable:
    """As much of a hyperparameter as can change a layout or a dtype."""
    if isinstance(value, Scheduled):
        return Scheduled, _kind(value.value)
    if isinstance(value, numbers.Number):
        return type(value), value == 0  # Optax leaves out a weight decay of zero.
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.dtype, getattr(value, "weak_type", False)
    return value


class Oracle(NamedTuple):
    stock: Factory
    arguments: Mapping[str, Any]  # A mask is one bool here, and a schedule is `Scheduled`.

    def with_arguments(self, **arguments: object) -> "Oracle":
        """Replaces arguments, except those that are None or that Optax does not take."""
        old = self.arguments.items()
        return Oracle(self.stock, {k: v if v is None else arguments.get(k, v) for k, v in old})

    def _ask(self, question: Hashable, answer: Callable[[], T]) -> T:
        default_float = jax.dtypes.canonicalize_dtype(float)
        key = self.stock, question, default_float, *map(_kind, self.arguments.values())
        if key not in _answers:
            _answers[key] = answer()
        return _answers[key]

    def layout(self, moments: Sequence[str]) -> Layout:
        def answer() -> Layout:
            state = jax.eval_shape(lambda: self.stock(**self.arguments).init(np.float32(0)))
            return labelled(state, moments)

        return self._ask("layout", answer)

    def result_types(
        self, of: Layout, types: Mapping[str, ResultType | None]
    ) -> Mapping[str, ResultType | None]:
        """From the types of "grad", "param" and the moments to those of "update" and the moments.

        Raises what Optax raises for such a leaf.
        """

        def answer() -> dict[str, ResultType | None]:
            # Optax 0.2.9 refuses an eps that the moments cannot hold, but ours is added in f32.
            zeros = {name: 0 * x for name, x in self.arguments.items() if name.startswith("eps")}
            return self.with_arguments(**zeros)._trace(of, types)

        return self._ask(tuple(types.items()), answer)

    def _trace(
        self, of: Layout, types: Mapping[str, ResultType | None]
    ) -> dict[str, ResultType | None]:
        def update(leaves: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
            state = jax.tree.map(lambda label: leaves.get(label, np.int32(0)), of)
            tx = self.stock(**self.arguments)
            update, state = tx.update(leaves["grad"], state, leaves["param"])
            return read("", of, state) | {"update": update}

        leaves = {
            label: each and jax.ShapeDtypeStruct((), each.dtype, weak_type=each.weak)
            for label, each in types.items()
        }
        with jax.numpy_dtype_promotion("standard"):
            results = jax.eval_shape(update, leaves)
        return {
            label: None if each is None else ResultType(each.dtype, each.weak_type)
            for label, each in results.items()
        }
