"""Runs an elementwise operation on a tree, with operands that are trees or scalars."""

import collections
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_mta._base import reporting, sharding
from jax_mta._base.dtypes import DTYPE_CODES, ResultType, math_dtype
from jax_mta._base.eligibility import reference_reason
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._foreach.table import POW, SCALAR_FLAGS, ListOperation
from jax_mta._launch import elementwise
from jax_mta._launch.elementwise import Member, PerLeaf


class _MappedLeaf(NamedTuple):
    position: int
    name: reporting.Name
    values: list[Any]  # The formula's arguments.
    arrays: list[Any]  # x, y and z as far as the operation has them. None stands for a scalar.
    result: ResultType


def is_scalar(value: object) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.ndim == 0
    return isinstance(value, numbers.Number)


def map_tree(
    caller: str,
    operation: ListOperation,
    tree: PyTree,
    operands: Mapping[str, PyTree] | None = None,
    dtype_of: Callable[[jax.Array], DTypeLike] | None = None,
) -> PyTree:
    """`operands` has y, z and alpha by their public names. `dtype_of(x)` overrides promotion."""
    flat = FlatTree(f"foreach.{caller}", "tree", tree)
    columns = {role: _column(flat, role, operand) for role, operand in (operands or {}).items()}
    groups = collections.defaultdict(list)
    known_types: dict[tuple, ResultType] = {}
    for index, (x, name) in enumerate(zip(flat.arrays(), flat.names(), strict=True)):
        if x is None:
            continue
        values = [x, *(_operand(flat, index, role, of[index]) for role, of in columns.items())]
        arrays = _arrays(flat, index, operation, ["tree", *columns], values)
        key = tuple((type(v), getattr(v, "dtype", 0), getattr(v, "weak_type", 0)) for v in values)
        if key not in known_types:
            with flat.naming(index):
                known_types[key] = _result_type(operation, values, dtype_of)
        leaf = _MappedLeaf(index, name, values, arrays, known_types[key])
        groups[_group_of(operation, leaf)].append(leaf)

    results: list[jax.Array | None] = [None] * len(flat.leaves)
    for (reason, math, *_), leaves in groups.items():
        if reason:
            with reporting.by_reference(operation.name, leaves, reason):
                outputs = [_by_formula(flat, operation, leaf) for leaf in leaves]
        else:
            outputs = _by_kernel(operation, math, leaves)
        for leaf, output in zip(leaves, outputs, strict=True):
            results[leaf.position] = output
    return flat.structure.unflatten(results)


def _column(flat: FlatTree, role: str, operand: PyTree) -> list[Any]:
    if is_scalar(operand):
        return [operand] * len(flat.leaves)
    if hasattr(operand, "shape") and not jax.tree_util.treedef_is_leaf(flat.structure):
        raise ValueError(
            f"jax_mta.{flat.caller}: {role} is an array of shape {operand.shape}. It must be a "
            "scalar, or a tree like the first, whose leaves may be scalars"
        )
    return flat.flatten_up_to(role, operand)


def _operand(flat: FlatTree, index: int, role: str, value: Any) -> Any:
    # A Python number stays one, as jax.numpy treats it apart: an integer power is exact.
    return value if type(value) in (bool, int, float, complex) else flat.array(index, role, value)


def _arrays(
    flat: FlatTree,
    index: int,
    operation: ListOperation,
    roles: Sequence[str],
    values: Sequence[Any],
) -> list[Any]:
    shape = values[0].shape
    for position, (role, value) in enumerate(zip(roles, values, strict=True)):
        is_alpha = position >= operation.operands
        if np.shape(value) not in ((), () if is_alpha else shape):
            wanted = "a scalar" if is_alpha else f"a scalar or of the leaf's shape, {shape}"
            raise ValueError(f"{flat.describe(index)}: {role} is {value.shape}, not {wanted}")
    return [values[0], *(None if is_scalar(v) else v for v in values[1 : operation.operands])]


def _result_type(
    operation: ListOperation, values: Sequence[Any], dtype_of: Callable | None
) -> ResultType:
    if dtype_of:
        return ResultType(jax.dtypes.canonicalize_dtype(dtype_of(values[0])))
    like = jax.eval_shape(lambda: operation.formula(*values))
    return ResultType(like.dtype, like.weak_type)


def _group_of(operation: ListOperation, leaf: _MappedLeaf) -> tuple[Any, ...]:
    arrays = [array for array in leaf.arrays if array is not None]
    avals = [jax.typeof(array) for array in arrays]
    reason = reference_reason(avals)
    if leaf.result.dtype not in DTYPE_CODES:
        reason = f"no kernel gives {leaf.result.dtype}"
    elif operation is POW and not _is_exact_exponent(leaf.values[1]):
        reason = reason or "the exponent is an integer that a float cannot stand for"
    if reason:
        return reason, None
    math = math_dtype([leaf.result.dtype, *(aval.dtype for aval in avals)])
    mesh = getattr(sharding.of_concrete(arrays), "mesh", None)
    return None, math, mesh, sharding.varying_axes(leaf.values)


def _is_exact_exponent(exponent: object) -> bool:
    """An integer's parity gives the sign. And unlike `x ** 0.0`, `x ** 0` has a slope at zero."""
    if isinstance(exponent, int):
        return 0 < abs(exponent) <= 1 << 24
    return not jnp.issubdtype(getattr(exponent, "dtype", float), jnp.integer)


def _by_formula(flat: FlatTree, operation: ListOperation, leaf: _MappedLeaf) -> jax.Array:
    with flat.naming(leaf.position):
        value = operation.formula(*leaf.values)
        return value if value.dtype == leaf.result.dtype else leaf.result.cast(value)


def _by_kernel(
    operation: ListOperation, math: np.dtype, leaves: Sequence[_MappedLeaf]
) -> list[Any]:
    columns: list[list[Any]] = [[], [], []]
    members = []
    for scalar_set, leaf in enumerate(leaves):
        flags = operation.code
        y_z_alpha = [0.0, 0.0, *(leaf.values[operation.operands :] or [1.0])]
        for i, (array, value) in enumerate(zip(leaf.arrays[1:], leaf.values[1:], strict=False)):
            if array is None:
                flags, y_z_alpha[i] = flags | SCALAR_FLAGS[i], value
        # jax.numpy rounds a lone operand to the result's dtype, but not an integer exponent.
        is_lone = len(leaf.values) == 2 and not (operation is POW and type(leaf.values[1]) is int)
        dtypes = [leaf.result.dtype if is_lone else math, math, math]
        for column, value, dtype in zip(columns, y_z_alpha, dtypes, strict=True):
            column.append((value, dtype))
        types = [leaf.result, *[None] * (operation.operands - 1)]
        placed = sharding.of_concrete([array for array in leaf.arrays if array is not None])
        more = {"scalar_set": scalar_set, "sharding": placed, "name": leaf.name}
        members.append(Member.of(flags, leaf.arrays, types, **more))

    scalars = [_gather(column, math) for column in columns]
    if not any(isinstance(scalar, PerLeaf) for scalar in scalars):
        members = [Member(spec._replace(scalar_set=0), arrays) for spec, arrays in members]
    return [result for result, *_ in elementwise.run(operation, math, scalars, members)[0]]


def _gather(column: Sequence[tuple[Any, np.dtype]], math: np.dtype) -> Any:
    """One scalar if the leaves share it, and otherwise a vector."""

    def convert(value: Any, dtype: np.dtype) -> Any:
        if not isinstance(value, jax.Array):
            with np.errstate(over="ignore"):
                return np.asarray(value, np.float64).astype(dtype).astype(math)
        is_exact = value.dtype in DTYPE_CODES and not value.weak_type
        return (value if is_exact else value.astype(dtype)).astype(math)

    distinct = {(id(value), dtype): (value, dtype) for value, dtype in column}
    converted = {key: convert(*pair) for key, pair in distinct.items()}
    if len(converted) == 1:
        return next(iter(converted.values()))
    on_host = not any(isinstance(value, jax.Array) for value in converted.values())
    return PerLeaf((np if on_host else jnp).stack([converted[id(v), dtype] for v, dtype in column]))
