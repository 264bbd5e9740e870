"""Spreads the shardings that a caller gives over a tree's leaves, and checks them."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_mta._base import sharding
from jax_mta._base.trees import FlatTree


def declared_shardings(flat: FlatTree, role: str, shardings: Any) -> list[Any]:
    """For each leaf its checked sharding, or None if its type says as much."""
    told = []
    for index, pair in enumerate(zip(_spread(flat, role, shardings), flat.leaves, strict=True)):
        with flat.naming(index):
            told.append(
                _checked(pair[0], pair[1].shape) if isinstance(pair[1], jax.Array) else None
            )
    return told


def _spread(flat: FlatTree, role: str, shardings: Any) -> list[Any]:
    try:
        return flat.spread(role, shardings)
    except ValueError:
        # Flax NNX keeps each sharding in a box, but hands an optimizer bare arrays.
        given = FlatTree(flat.caller, role, shardings)
        ours, theirs = flat.paths(), given.paths()
        if len(ours) == len(theirs) and all(map(str.startswith, theirs, ours)):
            return given.leaves
        raise


def _checked(given: Any, shape: tuple[int, ...]) -> NamedSharding | None:
    if isinstance(given, PartitionSpec):
        if (mesh := jax.sharding.get_abstract_mesh()).empty:
            raise ValueError("a PartitionSpec needs the mesh of jax.set_mesh")
        given = NamedSharding(mesh, given)
    if not isinstance(given, Sharding):
        raise TypeError(f"its sharding is {type(given)}, not a NamedSharding or a PartitionSpec")
    told = sharding.needing_to_be_told(given)
    if told:
        if any(entry is PartitionSpec.UNCONSTRAINED for entry in told.spec):
            raise ValueError(f"{told.spec} leaves an axis unconstrained")
        if len(told.spec) > len(shape):
            raise ValueError(f"{told.spec} has more axes than the shape {shape}")
        shards = sharding.shard_counts(told.spec, told.mesh.shape)
        if any(size % count for size, count in zip(shape, shards, strict=False)):
            raise ValueError(f"{told.spec} does not divide the shape {shape} evenly")
    return told
