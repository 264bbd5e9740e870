"""A call on whole arrays, as it stands in the program until XLA splits it.

It describes itself in plain data. So its text is the same in every process, which JAX's persistent
cache needs, and an exported program can be split by a process that has never traced it.
"""

import base64
import collections
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from jax_mta.runtime import sharding
from jax_mta.runtime.backends import SPLIT_PREFIX
from jax_mta.runtime.custom_call import Target
from jax_mta.runtime.producers import IN_PLACE_MARK

# The persistent cache knows a program by its text before it is split. Raise this with any change
# to what the partitioner makes of a call.
VERSION = 1


class Totals(NamedTuple):
    """The sums of a call, which come back complete on every device."""

    terms: int
    maxima: int  # How many of the last terms are maxima.
    math: str
    chunk: int
    per_leaf: bool


class SplitCall(NamedTuple):
    """Its operands are the kernel's, the scalars to wait for, the `ties`, and the devices' numbers.

    Its results are the kernel's, then the totals if it has any, and then a scalar to wait for.
    """

    op: str
    batch_rank: int
    attributes: dict[str, Any]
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
    platform: str = ""
    version: int = VERSION

    def encode(self) -> str:
        return json.dumps(self._asdict(), default=lambda code: {"base64": _to_text(code)})

    @classmethod
    def decode(cls, text: bytes) -> "SplitCall":
        fields = json.loads(text, object_hook=_bytes_if_encoded)
        if fields["version"] != VERSION:
            raise ValueError("jax_mta: this program was exported by another version of jax_mta")
        return cls(**fields | {"totals": fields["totals"] and Totals(*fields["totals"])})

    def launch(
        self, target: Target, operands: Sequence[jax.Array], after: Sequence[jax.Array] = ()
    ) -> list[jax.Array]:
        types = [ShapedArray(operands[like].shape, jnp.dtype(name)) for like, name in self.results]
        if totals := self.totals:
            rows = len(self.firsts) if totals.per_leaf else 1
            shape = (*operands[0].shape[: self.batch_rank], rows, totals.terms)
            types.append(ShapedArray(shape, np.dtype(totals.math)))
        types.append(ShapedArray((), np.float32))
        call = self._replace(peers=sharding.peers(target.ctx), platform=target.backend.platform)
        numbers = jnp.arange(sharding.device_count(target.ctx), dtype=np.int32)
        ties = [
            functools.reduce(jnp.add, (operands[each].astype(np.float32) for each in own))
            for own in self.ties([operand.shape for operand in operands])
        ]
        arrays = *operands, *after, *ties, numbers
        return _split_p.bind(*arrays, text=call.encode(), types=tuple(types))

    def ties(self, shapes: Sequence[tuple[int, ...]]) -> list[list[int]]:
        """The operands of each leaf that has several. The call takes their sum, and ignores it.

        XLA passes shardings through arithmetic first, and through a custom call only later, along
        with the model's products. The sums give each gradient its sharding as early as Optax's
        arithmetic would, so that the model is split in the same way.
        """
        by_leaf = collections.defaultdict(list)
        for operand, leaf in enumerate(self.owners):
            if leaf is not None and shapes[operand] == shapes[self.firsts[leaf]] != ():
                by_leaf[leaf].append(operand)
        return [own for leaf, own in by_leaf.items() if len(own) > 1 and leaf not in self.packed]


def _to_text(code: bytes) -> str:
    return base64.b64encode(code).decode()


def _bytes_if_encoded(fields: dict[str, Any]) -> Any:
    return base64.b64decode(fields["base64"]) if "base64" in fields else fields


def _sharding_rule(call: SplitCall, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """Tells XLA which axes belong together, so that shardings pass through as through arithmetic.

    Each *factor* is one such set of axes: one of the batch, or one of a leaf's arrays.
    """
    factors: dict[Any, int] = {}
    sizes: list[int] = []
    unsplit: list[int] = []

    def factor(key: Any, size: int, may_be_split: bool) -> int:
        if key not in factors:
            factors[key] = len(sizes)
            unsplit.extend([len(sizes)] * (not may_be_split))
            sizes.append(size)
        return factors[key]

    def of_operand(number: int) -> list[int]:
        shape, leaf = operands[number].shape, call.owners[number]
        keys: list[Any]
        if leaf is None or leaf in call.packed:
            keys, split_axes = [("operand", number)] * len(shape), call.batch_rank
        else:
            # An array with an element for each run shares the axes up to the one that is shorter.
            own = operands[call.firsts[leaf]].shape
            differing = (axis for axis, size in enumerate(shape) if size != own[axis])
            split_axes = next(differing, len(shape) - 1) + 1
            keys = [
                leaf if axis < split_axes else ("operand", number) for axis in range(len(shape))
            ]
        return [
            factor(("batch" if axis < call.batch_rank else key, axis), size, axis < split_axes)
            for axis, (key, size) in enumerate(zip(keys, shape, strict=True))
        ]

    def of_other(aval: ShapedArray, name: Any, batch_rank: int) -> list[int]:
        keys = (("batch" if axis < batch_rank else name, axis) for axis in range(aval.ndim))
        return [factor(key, size, False) for key, size in zip(keys, aval.shape, strict=True)]

    for first in call.firsts:  # These give the factors their sizes.
        of_operand(first)
    inputs = list(map(of_operand, range(len(call.owners))))
    outputs = [inputs[like] for like, _ in call.results]
    ties = [inputs[own[0]] for own in call.ties([aval.shape for aval in operands])]
    inputs += [[]] * (len(operands) - len(inputs) - len(ties) - 1)
    inputs += [*ties, of_other(operands[-1], "devices", 0)]
    outputs += [of_other(aval, "totals", call.batch_rank) for aval in results[len(outputs) :]]

    def mapping(numbers: Sequence[int]) -> Any:
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([number]) for number in numbers])

    return sdy.OpShardingRuleAttr.get(
        factor_sizes=sizes,
        operand_mappings=list(map(mapping, inputs)),
        result_mappings=list(map(mapping, outputs)),
        need_replication_factors=unsplit,
        blocked_propagation_factors=unsplit,
        is_custom=True,
    )


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, text: str, types: Any) -> Any:
    call = SplitCall.decode(text.encode())
    emitted = stablehlo.CustomCallOp(
        [ir.RankedTensorType.get(each.shape, mlir.dtype_to_ir_type(each.dtype)) for each in types],
        list(values),
        call_target_name=ir.StringAttr.get(SPLIT_PREFIX + call.op),
        backend_config=ir.StringAttr.get(text),
        # The kind of custom call whose configuration is text, which a partitioner is given.
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 2),
    )
    emitted.attributes["sdy.sharding_rule"] = _sharding_rule(call, ctx.avals_in, types)
    if call.aliases:
        emitted.attributes[IN_PLACE_MARK] = ir.UnitAttr.get()
    return emitted.results


_split_p = Primitive("jax_mta_split")
_split_p.multiple_results = True
_split_p.def_abstract_eval(lambda *avals, text, types: types)
mlir.register_lowering(_split_p, _lower, cacheable=False)
