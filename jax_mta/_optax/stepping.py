"""Takes an optimizer's step on trees: checks their leaves, and types each leaf's results."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_mta._base.arguments import needs_params, warn_if_traced_without_params
from jax_mta._base.dtypes import ResultType, keeping_state_dtypes, promoted
from jax_mta._base.trees import FlatTree
from jax_mta._optax.step import COUPLED_DECAY, Leaf, Step, run_step


def step_trees(
    step: Step,
    grads: FlatTree,
    params: Any,
    moments: Mapping[str, Any],
    flags: Sequence[int] | int,
    result_types: Callable[..., tuple[Any, ...]],
    *,
    applied: bool = True,
    skips_none: bool = False,
) -> list[Any]:
    """Returns the tree of updates, then the tree of each new moment.

    A moment that this optimizer does not keep is `...`. `result_types(flags, grad, param,
    *moments)` gives the types of a leaf's update and new moments. `applied` says that the updates
    are meant for the parameters, and `skips_none` that Optax lets a leaf with moments go without a
    gradient.
    """
    flags = [flags] * len(grads.leaves) if isinstance(flags, int) else flags
    param_leaves = [None] * len(flags)
    if any(map(step.op.reads_param, flags)):
        if params is None:
            raise needs_params(grads.caller)
        param_leaves = grads.flatten_up_to("params", params)
    elif params is not None:
        with contextlib.suppress(ValueError):  # Optax would not look at them.
            param_leaves = grads.flatten_up_to("params", params)
    elif applied:
        warn_if_traced_without_params(grads)
    moment_leaves = {
        role: grads.flatten_up_to(role, tree) for role, tree in moments.items() if tree is not ...
    }

    leaves = {}
    known_types: dict[Any, tuple[Any, ...]] = {}
    for index, (grad, name) in enumerate(zip(grads.arrays(), grads.names(), strict=True)):
        if grad is None:
            if not skips_none and any(of[index] is not None for of in moment_leaves.values()):
                raise ValueError(f"{grads.describe(index)} has moments, but its gradient is None")
            continue
        held = {role: grads.array(index, role, of[index]) for role, of in moment_leaves.items()}
        param = read_param = None
        if step.op.reads_param(flags[index]):
            param = read_param = grads.array(index, "params", param_leaves[index])
        elif isinstance(param_leaves[index], jax.Array):
            param = param_leaves[index]
        grads.check_shapes(index, updates=grad, params=read_param, **held)

        own_moments = tuple(held.get(role) for role in moments)
        arrays = (grad, read_param, *own_moments)
        key = (flags[index], *(a is not None and (a.dtype, a.weak_type) for a in arrays))
        if key not in known_types:
            with grads.naming(index):
                decay = (step.coupled_decay, param) if flags[index] & COUPLED_DECAY else ()
                known_types[key] = result_types(flags[index], promoted(grad, *decay), *arrays[1:])
        update_type, *types = known_types[key]
        if keeping_state_dtypes.value:
            pairs = zip(types, own_moments, strict=True)
            types = [None if old is None else new and ResultType(old.dtype) for new, old in pairs]
        leaves[index] = Leaf(grad, param, own_moments, flags[index], update_type, (*types,), name)

    results = dict(zip(leaves, run_step(step, list(leaves.values())), strict=True))
    return [
        grads.structure.unflatten(
            results[index][part] if index in results else None for index in range(len(flags))
        )
        for part in range(1 + len(moments))
    ]
