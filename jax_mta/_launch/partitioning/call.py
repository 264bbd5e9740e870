"""A call on whole arrays, as it stands in the program until XLA splits it.

It describes itself in plain data. So its text is the same in every process, which JAX's persistent
cache needs, and an exported program can be split by a process that has never traced it.
"""

import functools
import hashlib
import json
import math
import pathlib
from base64 import b64decode, b64encode
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_mta._base.sharding import Shape
from jax_mta._launch.custom_call import Attributes, Target, device_count
from jax_mta._launch.dataflow.values import IN_PLACE_MARK
from jax_mta._launch.partitioning import propagation
from jax_mta._launch.partitioning.propagation import Follower
from jax_mta._launch.tiles import AxisSum, Tiled, TiledLeaf
from jax_mta._native.backends import SPLIT_PREFIX


@functools.cache
def version() -> str:
    """A digest of all that can decide what becomes of a call, which is the package's source.

    JAX's persistent cache knows a program by its text before it is split.
    """
    files = sorted(pathlib.Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(map(pathlib.Path.read_bytes, files))).hexdigest()[:16]


def check_version(found: str) -> None:
    if found != version():
        raise ValueError("jax_mta: this program was exported by another version of jax_mta")


class Totals(NamedTuple):
    """The sums of a call, which come back complete on every device."""

    terms: int
    maxima: int  # How many of the last terms are maxima.
    math: str
    chunk: int
    per_leaf: bool


class SplitCall(NamedTuple):
    """Its operands are the kernel's, the scalars to wait for, each leaf's tie (see propagation.py),
    and the devices' numbers. Its results are the kernel's, any sums along axes, any totals, and a
    scalar to wait for.
    """

    op: str
    batch_rank: int
    attributes: Attributes
    # For each of the kernel's operands, its leaf. The scalars and the packed buffers have none.
    owners: Sequence[int | None]
    firsts: Sequence[int]  # For each leaf, an operand that has its shape.
    # For each of the kernel's results: the operand that gives its shape, and its dtype.
    results: Sequence[tuple[int, str]] = ()
    aliases: Sequence[tuple[int, int]] = ()
    totals: Totals | None = None
    packed: Sequence[int] = ()  # The leaves that have a part of a packed buffer.
    # The leaves whose kernel numbers their elements, and how many words it takes for that.
    numbered: Sequence[int] = ()
    position_words: int = 0
    # Inside a shard_map, the groups of devices that have the same place on its manual axes.
    peers: Sequence[Sequence[int]] | None = None
    tiled: Tiled | None = None
    platform: str = ""
    version: str = ""

    @property
    def ties(self) -> slice:
        """Where they are among the operands."""
        return slice(-1 - len(self.firsts), -1)

    def encode(self) -> str:
        return json.dumps(self._asdict(), default=lambda x: {"base64": b64encode(x).decode()})

    @classmethod
    def decode(cls, text: bytes) -> Self:
        fields = json.loads(text, object_hook=_bytes_if_encoded)
        check_version(fields["version"])
        fields["totals"] = fields["totals"] and Totals(*fields["totals"])
        return cls(**fields | {"tiled": fields["tiled"] and Tiled.from_json(fields["tiled"])})

    def axis_sums(self) -> list[tuple[int, TiledLeaf, AxisSum]]:
        return self.tiled.sums() if self.tiled else []

    def whole_owners(self, shapes: Sequence[Shape]) -> list[int | None]:
        """As `owners`, but without the arrays that have an element for each block or row."""
        pairs = zip(self.owners, shapes, strict=False)
        return [
            x if x is not None and shape == shapes[self.firsts[x]] else None for x, shape in pairs
        ]

    def launch(
        self,
        target: Target,
        operands: Sequence[jax.Array],
        after: Sequence[jax.Array] = (),
        replaced: Collection[int] = (),
    ) -> list[jax.Array]:
        """`replaced` are the operands whose shardings the results should keep."""
        types = [ShapedArray(operands[like].shape, jnp.dtype(name)) for like, name in self.results]
        for leaf, own, each in self.axis_sums():
            shape = own.kept(each, operands[self.firsts[leaf]].shape)
            types.append(ShapedArray(shape, np.dtype(each.dtype)))
        if totals := self.totals:
            rows = len(self.firsts) if totals.per_leaf else 1
            shape = (*operands[0].shape[: self.batch_rank], rows, totals.terms)
            types.append(ShapedArray(shape, np.dtype(totals.math)))
        types.append(ShapedArray((), np.float32))
        call = self._replace(
            peers=peers(target.ctx), platform=target.backend.platform, version=version()
        )
        numbers = jnp.arange(device_count(target.ctx), dtype=np.int32)
        by_member = operands[0][..., 0, 0] if self.batch_rank and self.owners[0] is None else None
        leaves = self.whole_owners([operand.shape for operand in operands])
        ties = propagation.ties(operands, leaves, replaced, by_member)
        return _split_p.bind(*operands, *after, *ties, numbers, text=call.encode(), types=(*types,))


def peers(ctx: mlir.LoweringRuleContext) -> list[list[int]] | None:
    """The groups of devices that share their arrays, if a shard_map makes more than one."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext) or context.mesh.size == device_count(ctx):
        return None
    is_auto = [axis not in context.manual_axes for axis in context.mesh.axis_names]
    numbers = np.arange(context.mesh.size).reshape(context.mesh.axis_sizes)
    by_group = numbers.transpose(np.argsort(is_auto, kind="stable"))
    return by_group.reshape(-1, device_count(ctx)).tolist()


def _bytes_if_encoded(fields: Attributes) -> Attributes | bytes:
    return b64decode(fields["base64"]) if "base64" in fields else fields


def _sharding_rule(call: SplitCall, operands: list[Shape], results: list[Shape]) -> ir.Attribute:
    shapes, packed = [operands[first] for first in call.firsts], set(call.packed)
    largest = max(range(len(shapes)), key=lambda leaf: math.prod(shapes[leaf]))

    def following(leaf: int | None, shape: Shape) -> Follower:
        if leaf is None or leaf in packed:
            return Follower(shape, largest, range(call.batch_rank))
        if all(size in (1, whole) for size, whole in zip(shape, shapes[leaf], strict=True)):
            return Follower(shape, leaf, [axis for axis, size in enumerate(shape) if size > 1])
        # The scales of int8 moments have the leaf's first axes, and then a shorter one.
        shorter = (axis for axis, size in enumerate(shape) if size != shapes[leaf][axis])
        return Follower(shape, leaf, range(next(shorter) + 1))

    inputs = list(map(Follower, operands))
    whole_owners = call.whole_owners(operands)
    for number, leaf in enumerate(call.owners):
        if leaf != whole_owners[number]:
            inputs[number] = following(leaf, operands[number])
    inputs[call.ties] = (Follower(x, leaf, range(len(x))) for leaf, x in enumerate(shapes))
    owners = [call.owners[like] for like, _ in call.results]
    owners += [leaf for leaf, *_ in call.axis_sums()] + [None] * bool(call.totals)
    return propagation.sharding_rule(inputs, [*map(following, owners, results), Follower(())])


def emit(
    op: str, text: str, values: Sequence[ir.Value], types: Sequence[ShapedArray], rule: ir.Attribute
) -> stablehlo.CustomCallOp:
    emitted = stablehlo.CustomCallOp(
        [ir.RankedTensorType.get(each.shape, mlir.dtype_to_ir_type(each.dtype)) for each in types],
        list(values),
        call_target_name=ir.StringAttr.get(SPLIT_PREFIX + op),
        backend_config=ir.StringAttr.get(text),
        # The kind of custom call whose configuration is text, which a partitioner is given.
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 2),
    )
    emitted.attributes["sdy.sharding_rule"] = rule
    return emitted


def _lower(_: object, *values: ir.Value, text: str, types: Sequence[ShapedArray]) -> list[ir.Value]:
    call = SplitCall.decode(text.encode())
    operands, results = [tuple(x.type.shape) for x in values], [x.shape for x in types]
    emitted = emit(call.op, text, values, types, _sharding_rule(call, operands, results))
    if call.aliases:
        emitted.attributes[IN_PLACE_MARK] = ir.UnitAttr.get()
    return list(emitted.results)


_split_p = Primitive("jax_mta_split")
_split_p.multiple_results = True
_split_p.def_abstract_eval(lambda *avals, text, types: types)
mlir.register_lowering(_split_p, _lower, cacheable=False)
