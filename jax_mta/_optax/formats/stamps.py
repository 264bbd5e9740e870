"""What a stored state says of its own format, so that no other is taken for it.

Checkpoint libraries restore by name or by position, and a traced step sees shapes but no values. So
the version and a digest of the layout are in a key, in the shape of an array, and in its values.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Stamp = dict[str, jax.Array]


def describe(leaf: Any) -> str:
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def _digest(description: str) -> int:
    return int(hashlib.sha256(description.encode()).hexdigest()[:8], 16)


class Format(NamedTuple):
    name: str
    version: int
    # Whether the shape also depends on details that the key cannot have, such as the tree's dtypes.
    shapes_vary: bool = False

    def stamp(self, description: str, like: Any, details: str = "") -> Stamp:
        """It lies on the devices that the array `like` lies on."""
        detailed = _digest(f"{description} {details}") if self.shapes_vary else None
        return filled(self.type_of(_digest(description), detailed), like)

    def type_of(self, digest: int, detailed: int | None = None) -> dict[str, jax.ShapeDtypeStruct]:
        shape = self._shape(digest if detailed is None else detailed)
        return {f"{self.name}_v{self.version}_{digest:08x}": jax.ShapeDtypeStruct(shape, np.uint32)}

    def _shape(self, digest: int) -> tuple[int, int, int]:
        return self.version, 1 + digest % 64, 1 + digest // 64 % 64

    def check(
        self, caller: str, stamp: Any, description: str | None = None, details: str | None = None
    ) -> None:
        """Without a description, the key is trusted to be that of the right one."""
        array: Any
        key, array = next(iter(stamp.items())) if isinstance(stamp, dict) and stamp else ("", None)
        found = re.fullmatch(rf"{self.name}_v(\d+)_([0-9a-f]{{8}})", str(key))
        if not found or np.ndim(array) < 3:
            raise ValueError(f"jax_mta.{caller}: the {self.name} state has no valid `format`")
        if np.ndim(array) > 3:
            raise ValueError(f"jax_mta.{caller}: the {self.name} state is a batch, so use jax.vmap")
        for version in (int(found[1]), array.shape[0]):
            if version != self.version:
                raise ValueError(
                    f"jax_mta.{caller}: the {self.name} state has format version {version}, and "
                    f"this jax_mta reads version {self.version} here"
                )
        digest = int(found[2], 16) if description is None else _digest(description)
        is_known = not isinstance(array, jax.core.Tracer)
        shape = self._shape(digest if details is None else _digest(f"{description} {details}"))
        is_free = self.shapes_vary and details is None
        fits = int(found[2], 16) == digest and (is_free or array.shape == shape)
        if not fits or (is_known and np.any(np.asarray(array) != digest)):
            raise ValueError(
                f"jax_mta.{caller}: the {self.name} state was made for another tree, or with "
                "other options"
            )


def filled(stamp: Mapping[str, Any], like: Any) -> Stamp:
    """The stamp of this key and shape, on the devices that the array `like` lies on."""
    ((key, array),) = stamp.items()
    return {key: on_mesh_of(like, np.full(array.shape, digest_of(stamp), np.uint32))}


def digest_of(stamp: Mapping[str, Any]) -> int:
    return int(next(iter(stamp))[-8:], 16)


def version_of(stamp: Any) -> int:
    """By its key. It is 1 for what is no stamp, which `Format.check` then refuses."""
    found = re.search(r"_v([1-9]\d*)_", str(list(stamp) if isinstance(stamp, dict) else ""))
    return int(found[1]) if found else 1


def on_mesh_of(like: Any, array: Any, spec: jax.P | None = None) -> jax.Array:
    """Puts a new array on the mesh of `like`. By default it is whole on each device."""
    spec = jax.P() if spec is None else spec
    if isinstance(like, jax.core.Tracer):
        mesh = jax.typeof(like).sharding.mesh
        return (
            jax.sharding.reshard(array, jax.NamedSharding(mesh, spec))
            if mesh.explicit_axes
            else jnp.asarray(array)
        )
    if isinstance(getattr(like, "sharding", None), jax.NamedSharding):
        return jax.device_put(array, jax.NamedSharding(like.sharding.mesh, spec))
    return jnp.asarray(array)
