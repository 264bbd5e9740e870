"""Registers with XLA how our calls are split. It is one of two files with JAX's private names.

Public `custom_partitioning` puts an address in the program, which so misses the persistent cache
and cannot be exported. If these names change, `problem` says so, and no call is made to be split.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_mta._base.sharding import Shape
from jax_mta._launch.custom_call import ArrayFunction
from jax_mta._launch.partitioning import tiling
from jax_mta._launch.partitioning.tiling import Cut, Tiling
from jax_mta._native.backends import SPLIT_PREFIX

# Private classes of jaxlib's `xla_client`, which is not imported before it has been checked.
HloSharding: TypeAlias = Any
XlaShape: TypeAlias = Any

_VERDICT, _PATIENCE_MS = "jax_mta/compiler", 60_000


class Split(NamedTuple):
    """One device's function of its shards, and the tilings that it takes and gives."""

    on_device: ArrayFunction
    platform: str
    operands: Sequence[Tiling]
    results: Sequence[Tiling]


# From a call's text, its operands' shapes and tilings, and the tilings that XLA expects of its
# results. The last operand has an element for each device.
Splitter = Callable[[bytes, Sequence[Shape], Sequence[Tiling], Sequence[Tiling]], Split]


class _Partitioner:
    def __init__(self, ops: Sequence[str], splitter: Splitter) -> None:
        from jax._src import xla_bridge
        from jax._src.interpreters.mlir import build_mlir_module_helper
        from jaxlib import xla_client

        self._ops, self._splitter = ops, splitter
        self._type = xla_client.HloSharding
        self._replicas = [xla_client.OpSharding.Type.REPLICATED]
        self._to_bytecode = mlir.module_to_bytecode
        self._to_module = functools.partial(
            build_mlir_module_helper,
            name="on_device",
            backend=None,
            axis_context=mlir.ShardingContext(1),
        )
        inspect.signature(self._to_module).bind(None, platforms=())
        self._register_one = xla_client.register_custom_call_partitioner
        self._check_shardings(xla_client.Shape)
        self._register()
        # A GPU's plugin has a copy of XLA of its own.
        xla_bridge.register_plugin_callbacks(self._register)

    def _check_shardings(self, shape_type: XlaShape) -> None:
        """Tries on import what `_partition` will use, as it is too late to fall back there."""
        sample = Cut(2, (0, 1, 0, 1)), Cut()
        shape = shape_type.tuple_shape([shape_type.array_shape(np.dtype(np.float32), (2, 3))])
        (back,) = self._type.tuple_sharding(shape, [self._sharding(sample, 4)]).tuple_elements()
        if self._tiling(back, len(shape.tuple_shapes()[0].dimensions())) != sample:
            raise ValueError("XLA describes shardings in another way")

    def _register(self, **plugin: object) -> None:
        for op in self._ops:
            # Only the middle callback runs. Shardy propagates by the call's sharding rule instead.
            callbacks = lambda sharding, *_: sharding, self._partition, lambda *_: None
            self._register_one(SPLIT_PREFIX + op, *callbacks, **plugin)

    def _tiling(self, sharding: HloSharding, rank: int) -> Tiling:
        if not sharding.is_tiled():
            return tiling.whole(rank)
        grid = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
        return tiling.from_grid(grid, rank)

    def _sharding(self, cuts: Tiling, devices: int) -> HloSharding:
        if tiling.shard_count(cuts) == 1:
            return self._type.replicate()
        grid = tiling.to_grid(cuts, devices)
        return self._type.subgroup_with_device_ordering(grid, self._replicas)

    def _partition(
        self,
        types: Sequence[XlaShape],
        given: Sequence[HloSharding],
        result_type: XlaShape,
        expected: HloSharding,
        text: bytes,
    ) -> tuple[bytes, list[HloSharding], HloSharding]:
        """Returns one device's program, and the shardings that it takes and gives."""
        to_tiling, shapes = functools.cache(self._tiling), [(*x.dimensions(),) for x in types]
        (devices,) = shapes[-1]
        # An equal sharding of our making might order the replicas otherwise, and cost an exchange.
        known: dict[Tiling, HloSharding] = {}

        def read(sharding: HloSharding, of: XlaShape) -> Tiling:
            cuts = to_tiling(sharding, len(of.dimensions()))
            has_only_replicas = set(sharding.subgroup_types()) <= set(self._replicas)
            if tiling.shard_count(cuts) > 1 and has_only_replicas:
                known.setdefault(cuts, sharding)
            return cuts

        def write(cuts: Tiling) -> HloSharding:
            return known.get(cuts) or self._sharding(cuts, devices)

        operands: Sequence[Tiling] = list(map(read, given, types))
        results: Sequence[Tiling] = list(
            map(read, expected.tuple_elements(), result_type.tuple_shapes())
        )
        on_device, platform, operands, results = self._splitter(text, shapes, operands, results)
        rows = zip(shapes, operands, types, strict=True)
        local = [
            ShapedArray(tiling.shard_shape(shape, cuts), x.numpy_dtype()) for shape, cuts, x in rows
        ]
        program = self._lowered(on_device, local, platform)
        placed = self._type.tuple_sharding(result_type, list(map(write, results)))
        return program, list(map(write, operands)), placed

    def _lowered(
        self, function: ArrayFunction, types: Sequence[ShapedArray], platform: str
    ) -> bytes:
        # XLA may call back in the user's thread, where a mesh or another precision is in force.
        with jax.enable_x64(True), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            jaxpr = jax.make_jaxpr(function)(*types)
            return self._to_bytecode(self._to_module(jaxpr, platforms=(platform,)))


_problems: list[str] = []


def register(ops: Sequence[str], splitter: Splitter) -> None:
    """Has XLA call `splitter` for each custom call whose target is `SPLIT_PREFIX + op`."""
    try:
        _Partitioner(ops, splitter)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        _problems.append(f"JAX {jax.__version__} does not let jax_mta split its calls ({error})")


def register_plain_form(primitive: Primitive, function: Callable[..., Any]) -> None:
    """Under `jax_partitioning`, JAX splits each operation itself, and needs ours as its own."""

    def rule(ins: object, outs: object, *operands: jax.Array, **params: object) -> object:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return primitive.bind(*operands, **params)
        from jax._src.interpreters import mlir as private

        plain = private.partition_fun(function, primitive.multiple_results)  # type: ignore[attr-defined]
        return plain(ins, outs, *operands, **params)

    with contextlib.suppress(ImportError, AttributeError):  # Earlier versions have no such mode.
        from jax._src import core

        core.decompose_partition_rules[primitive] = rule  # type: ignore[attr-defined]


@functools.cache
def first_problem_of_all_processes(own: str | None) -> str | None:
    """Gives all processes one answer. The first that is written stands, so none can differ."""
    try:
        from jax._src.distributed import global_state

        store: Any = global_state.client
        if own:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                store.key_value_set(_VERDICT, f"in process {jax.process_index()}, {own}")
        # A process that lowers a step alone, as for a look at its text, waits here in vain.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            store.wait_at_barrier(_VERDICT, _PATIENCE_MS)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            store.key_value_set(_VERDICT, "-")
        verdict = store.blocking_key_value_get(_VERDICT, _PATIENCE_MS)
    except (ImportError, AttributeError, TypeError):
        return None  # A process with a problem then raises it.
    return None if verdict == "-" else verdict


def problem() -> str | None:
    """Why XLA could not split a call; None if it can."""
    # From JAX 0.12 on, Shardy runs whatever the flag says.
    is_on = jax.config.values.get("jax_use_shardy_partitioner", True)
    if not is_on and jax.__version_info__ < (0, 12):
        return "jax_use_shardy_partitioner is off"
    return next(iter(_problems), None)
