"""Takes an optimizer's step on trees: checks their leaves, and types each leaf's results."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import numpy as np

from jax_mta._base.arguments import needs_params
from jax_mta._base.dtypes import ResultType, keeping_state_dtypes, promoted
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax.builtin.leaf_step import COUPLED_DECAY, Step, StepLeaf, reads_param, run_step


def step_trees(
    step: Step,
    grads: FlatTree,
    params: PyTree,
    moments: Mapping[str, PyTree],
    flags: Sequence[int] | int,
    result_types: Callable[..., tuple],
) -> list[PyTree]:
    """Returns the tree of updates, then the new tree for each of `moments`. See `step_leaves`."""
    leaves = step_leaves(step, grads, params, moments, flags, result_types)
    results = dict(zip(leaves, run_step(step, list(leaves.values())), strict=True))
    roles = [f"state.{name}" for name in step.rule.moments]
    return [
        grads.with_leaves({index: each[part] for index, each in results.items()})
        for part in (0, *(1 + roles.index(role) for role in moments))
    ]


def step_leaves(
    step: Step,
    grads: FlatTree,
    params: PyTree,
    moments: Mapping[str, PyTree],
    flags: Sequence[int] | int,
    result_types: Callable[..., tuple],
) -> dict[int, StepLeaf]:
    """Returns the leaves that have a gradient, by their indices.

    `moments` has those of the rule that the state holds, as "state.mu" and so on.
    `result_types(flags, grad, param, *moments, param_dtype)` gives the types of a leaf's update and
    new moments. It gets the parameter only if the step reads it.
    """
    flags = [flags] * len(grads.leaves) if isinstance(flags, int) else flags
    roles = [f"state.{name}" for name in step.rule.moments]
    reads = {each: reads_param(step.rule, each) for each in set(flags)}
    param_leaves = _param_leaves(grads, params, required=any(reads.values()))
    moment_leaves = {role: grads.flatten_up_to(role, tree) for role, tree in moments.items()}

    leaves = {}
    known_types: dict[Hashable, tuple] = {}
    for index, (grad, name) in enumerate(zip(grads.arrays(), grads.names(), strict=True)):
        if grad is None:
            own = [moment_leaves[role][index] if role in moments else None for role in roles]
            if not _allows_none(result_types, flags[index], own):
                raise ValueError(f"{grads.describe(index)} has moments, but its gradient is None")
            continue
        held = {role: grads.array(index, role, of[index]) for role, of in moment_leaves.items()}
        param = read_param = None
        if reads[flags[index]]:
            param = read_param = grads.array(index, "params", param_leaves[index])
        elif isinstance(param_leaves[index], jax.Array):
            param = param_leaves[index]
        grads.check_shapes(index, updates=grad, params=read_param, **held)

        own_moments = tuple(map(held.get, roles))
        arrays = (grad, read_param, *own_moments)
        param_dtype = None if param is None else param.dtype
        key = (
            flags[index],
            getattr(param_dtype, "num", None),
            *(None if a is None else (a.dtype, a.weak_type) for a in arrays),
        )
        if key not in known_types:
            with grads.naming(index):
                decay = (step.coupled_decay, param) if flags[index] & COUPLED_DECAY else ()
                known_types[key] = result_types(
                    flags[index], promoted(grad, *decay), *arrays[1:], param_dtype=param_dtype
                )
        update_type, *types = known_types[key]
        if keeping_state_dtypes.value:
            types = [None if old is None else ResultType(old.dtype) for old in own_moments]
        leaves[index] = StepLeaf(
            grad, param, own_moments, flags[index], update_type, (*types,), name
        )
    return leaves


def _param_leaves(grads: FlatTree, params: PyTree, *, required: bool) -> list:
    if required and params is None:
        raise needs_params(grads.caller)
    if params is not None:
        # Optax does not look at parameters that it does not need, so they may be anything.
        with contextlib.nullcontext() if required else contextlib.suppress(ValueError):
            return grads.flatten_up_to("params", params)
    return [None] * len(grads.leaves)


def _allows_none(result_types: Callable[..., tuple], flags: int, moments: Sequence[object]) -> bool:
    """Some of Optax's optimizers take None for a gradient, and drop that leaf's moments."""
    stand_ins = [None if moment is None else np.float32(0) for moment in moments]
    try:
        has_none = all(moment is None for moment in moments)
        return has_none or not any(result_types(flags, None, None, *stand_ins))
    except (TypeError, ValueError, AttributeError):
        return False
