"""What the optimizers share: learning rates, result dtypes, and the walk over the leaves."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_mta.optimizers.trees import FlatTree
from jax_mta.runtime import reporting
from jax_mta.runtime.step import Leaf, run_step
from jax_mta.runtime.step_call import ResultType, StepOp


def promoted(*values: Any) -> ResultType:
    """The type of arithmetic on these arrays, scalars and result types. None is left out."""
    stand_ins = [
        (value.dtype.type(0).item() if value.weak else value.dtype)
        if isinstance(value, ResultType)
        else value
        for value in values
        if value is not None
    ]
    return ResultType(*jax.dtypes.result_type(*stand_ins, return_weak_type_flag=True))


def stored_as(dtype: Any, otherwise: ResultType) -> ResultType:
    return otherwise if dtype is None else ResultType(jax.dtypes.canonicalize_dtype(dtype))


def at_least_f32(value: Any) -> Any:
    """Keeps arithmetic on a hyperparameter out of the half types, and otherwise as Optax has it."""
    is_half = getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16)
    return value.astype(jnp.float32) if is_half else value


def evaluate(value: Any, state: Any) -> tuple[Any, Any]:
    """Returns a constant, or a schedule's value at the state's count, and the next state."""
    if not callable(value):
        return value, state
    return value(state.count), state._replace(count=optax.safe_increment(state.count))


class StepSize(NamedTuple):
    value: Any
    scheduled: bool = False

    def scale_type(self, direction: ResultType) -> ResultType:
        """Optax casts a schedule's value to the direction's dtype, but lets a constant promote."""
        return ResultType(direction.dtype) if self.scheduled else promoted(direction, self.value)


def step_size(learning_rate: Any, state: Any) -> tuple[StepSize, Any]:
    if learning_rate is None:
        return StepSize(1), state
    rate, state = evaluate(learning_rate, state)
    return StepSize(-1 * rate, callable(learning_rate)), state


def chained(caller: str, state: Any, length: int) -> Any:
    if not isinstance(state, tuple | list) or len(state) != length:
        raise ValueError(f"jax_mta.{caller}: the state is not one that this optimizer's init made")
    return state


def transformation(init: Any, update: Any) -> optax.GradientTransformationExtraArgs:
    def update_ignoring_extras(updates: Any, state: Any, params: Any = None, **_: Any) -> Any:
        return update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update_ignoring_extras)


def warn_if_traced_without_params(caller: str, updates: Any, params: Any) -> None:
    if params is None and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(updates)):
        reporting.warn_once(
            f"{caller} was traced without params. Call update(grads, state, params), and the "
            "parameters are updated in the same pass."
        )


def step_trees(
    op: StepOp,
    scalars: Any,
    grads: FlatTree,
    params: Any,
    moments: Mapping[str, Any],
    flags: Sequence[int],
    result_types: Callable[..., tuple[Any, ...]],
) -> list[Any]:
    """Returns the tree of updates, then the tree of each new moment.

    A moment that this optimizer does not keep is `...`. `result_types(flags, grad, param,
    *moments)` gives the types of a leaf's update and new moments.
    """
    param_leaves = [None] * len(flags)
    if any(leaf_flags & op.param_flags for leaf_flags in flags):
        param_leaves = grads.beside("params", params)
    elif params is not None:
        with contextlib.suppress(ValueError):  # Optax would not look at them.
            param_leaves = grads.beside("params", params)
    moment_leaves = {
        role: grads.beside(role, tree) for role, tree in moments.items() if tree is not ...
    }

    leaves = {}
    known_types: dict[Any, tuple[Any, ...]] = {}
    for index, grad in enumerate(grads.arrays()):
        if grad is None:
            continue
        held = {role: grads.array(index, role, of[index]) for role, of in moment_leaves.items()}
        param = read_param = None
        if flags[index] & op.param_flags:
            param = read_param = grads.array(index, "params", param_leaves[index])
        elif isinstance(param_leaves[index], jax.Array):
            param = param_leaves[index]
        grads.check_shapes(index, updates=grad, params=read_param, **held)

        own_moments = tuple(held.get(role) for role in moments)
        arrays = (grad, read_param, *own_moments)
        key = (flags[index], *(a is not None and (a.dtype, a.weak_type) for a in arrays))
        if key not in known_types:
            try:
                known_types[key] = result_types(flags[index], *arrays)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{grads.describe(index)}: {error}") from error
        update_type, *moment_types = known_types[key]
        leaves[index] = Leaf(grad, param, own_moments, flags[index], update_type, (*moment_types,))

    results = dict(zip(leaves, run_step(op, scalars, list(leaves.values())), strict=True))
    return [
        grads.structure.unflatten(
            results[index][part] if index in results else None for index in range(len(flags))
        )
        for part in range(1 + len(moments))
    ]
