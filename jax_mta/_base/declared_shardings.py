"""Spreads the shardings that a caller gives over a tree's leaves, and checks them."""

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_mta._base import sharding
from jax_mta._base.sharding import Shape
from jax_mta._base.trees import FlatTree, PyTree


def declared_shardings(flat: FlatTree, role: str, shardings: PyTree) -> list[NamedSharding | None]:
    """Each leaf's checked sharding, or None where the leaf's type already shows it."""
    declared = []
    for index, given in enumerate(_spread(flat, role, shardings)):
        leaf = flat.leaves[index]
        with flat.naming(index):
            declared.append(_checked(given, leaf.shape) if isinstance(leaf, jax.Array) else None)
    return declared


def _spread(flat: FlatTree, role: str, shardings: PyTree) -> list[object]:
    try:
        return flat.spread(role, shardings)
    except ValueError:
        # Flax NNX keeps each sharding in a box, but hands an optimizer bare arrays.
        given = FlatTree(flat.caller, role, shardings)
        ours, theirs = flat.paths(), given.paths()
        if len(ours) == len(theirs) and all(map(str.startswith, theirs, ours)):
            return given.leaves
        raise


def _checked(given: object, shape: Shape) -> NamedSharding | None:
    if isinstance(given, PartitionSpec):
        if (mesh := jax.sharding.get_abstract_mesh()).empty:
            raise ValueError("a PartitionSpec needs the mesh of jax.set_mesh")
        given = NamedSharding(mesh, given)
    if not isinstance(given, Sharding):
        raise TypeError(f"its sharding is {type(given)}, not a NamedSharding or a PartitionSpec")
    if declared := sharding.if_auto(given):
        if any(entry is PartitionSpec.UNCONSTRAINED for entry in declared.spec):
            raise ValueError(f"{declared.spec} leaves an axis unconstrained")
        if len(declared.spec) > len(shape):
            raise ValueError(f"{declared.spec} has more axes than the shape {shape}")
        shards = sharding.shard_counts(declared.spec, declared.mesh.shape)
        if any(size % count for size, count in zip(shape, shards, strict=False)):
            raise ValueError(f"{declared.spec} does not divide the shape {shape} evenly")
    return declared
