"""A generated kernel as a call of the multi-tensor primitive, which compiles it when lowered."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from jax_mta._base import reporting
from jax_mta._base.slots import Access, array_of, input_slot, is_output, output_slot
from jax_mta._ir import source
from jax_mta._ir.kernel import Instruction, Variant
from jax_mta._launch import elementwise_lowering, positions, targets
from jax_mta._launch.custom_call import Operand, Target, emit_reference
from jax_mta._launch.elementwise import ElementwiseCall, LeafSpec, Op
from jax_mta._launch.kernel_call import PlacedLeaf
from jax_mta._launch.tiles import AxisSum, Tiled, TiledLeaf, adder_kind
from jax_mta._native import building, hosts
from jax_mta._native.backends import GENERATED
from jax_mta._native.compilers import CompilerError

_MAX_FLAGS = 63  # As in ffi/core/table.h.
ORIGINAL_RUNS = "no kernel is generated, and XLA runs the original"


class _TooManyMixes(Exception):
    """Unlike a CompilerError, this happens on every host alike, so all can fall back together."""


@dataclasses.dataclass(frozen=True)
class GeneratedOp(Op):
    """A leaf's flags are the index of its variant. The call's one scalar operand is the table."""

    variants: tuple[Variant, ...]
    arity: source.Arity
    in_a_step: bool  # Otherwise it is from tree_map.

    name = GENERATED

    def evaluate(self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]) -> list[Any]:
        """Returns the results, the sums' terms and the maxima's terms, each padded with None."""
        row = range(spec.matrices.columns if spec.matrices else 0, 0)
        groups = self.variants[spec.flags].evaluate(scalars[0], arrays, row)
        counts = self.arity.arrays, self.arity.sums, self.arity.maxima
        padded = (own + [None] * (n - len(own)) for own, n in zip(groups, counts, strict=True))
        return [value for own in padded for value in own]


@dataclasses.dataclass(frozen=True, repr=False)
class GeneratedCall(ElementwiseCall):
    op: GeneratedOp

    @property
    def sums(self) -> int:
        return self.op.arity.terms

    @property
    def maxima(self) -> int:
        return self.op.arity.maxima

    @property
    def is_positional(self) -> bool:
        return bool(self.buffers) or any(x.positional or x.access for x in self.op.variants)

    @property
    def frees_gradients(self) -> bool:
        return self.op.in_a_step

    def roles(self, spec: LeafSpec) -> tuple[Sequence[int], Sequence[int]]:
        variant = self.op.variants[spec.flags]
        return variant.replaced, variant.spare

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if self.batch_rank or not self.is_positional:
            return super().reference(*operands)
        (table, *buffers), leaves = self.split_operands(operands)
        results, axis_sums, sums = [], [], []
        for spec, arrays in zip(self.leaves, leaves, strict=True):
            like = jax.typeof(next(array for array in arrays if array is not None))
            for slot, window in (each for each in spec.windows if not is_output(each[0])):
                buffer = buffers[window.buffer]
                arrays[array_of(slot)] = window.read(buffer, like.shape, like.sharding.spec)
            values, own = self._leaf_reference([table], spec, arrays)
            for slot, window in (each for each in spec.windows if is_output(each[0])):
                buffer = buffers[window.buffer]
                buffers[window.buffer] = window.write(buffer, values[array_of(slot)])
            results += [value for value, wanted in zip(values, spec.wanted, strict=True) if wanted]
            for each in spec.matrices.sums if spec.matrices else ():
                fold, axes = (
                    jnp.max if each.is_max else jnp.sum,
                    cast(TiledLeaf, spec.matrices).summed(each),
                )
                axis_sums.append(fold(values[each.array], tuple(axes), keepdims=True))
            sums.append(own)
        results += [each for each, written in zip(buffers, self.buffers, strict=True) if written]
        return results + axis_sums + [jnp.array(sums, self.math)] * self.norms

    def _leaf_reference(
        self, scalars: Sequence[Any], spec: LeafSpec, arrays: list[Any]
    ) -> tuple[Sequence[Any], list[Any]]:
        values = self.op.evaluate([scalars[0][spec.scalar_set]], spec, arrays)
        folds = [jnp.sum] * self.op.arity.sums + [jnp.max] * self.maxima
        pairs = zip(folds, values[len(arrays) :], strict=True)
        sums = [0 if term is None else fold(term.astype(self.math)) for fold, term in pairs]
        return values[: len(arrays)], sums

    def scalar_table(self, target: Target, scalars: Sequence[Operand]) -> Operand:
        return scalars[0]

    def is_numbered(self, spec: LeafSpec) -> bool:
        return self.op.variants[spec.flags].positional

    def position_words(self, attributes: dict[str, Any]) -> int:
        return (attributes["scalars"] - self.op.arity.scalars) // 2

    def attributes(
        self, target: Target, batches: Sequence[Sequence[PlacedLeaf]]
    ) -> Callable[[Sequence[PlacedLeaf]], dict[str, Any]]:
        """Compiles the kernel. Only now are the operands' stored dtypes and aliases known."""
        numbered = (leaf for batch in batches for leaf in batch if self.is_numbered(leaf.spec))
        words = positions.word_count(x.splittable(target)[self.batch_rank :] for x in numbered)
        arity = self.op.arity._replace(position_words=words)
        code, numbers = source.FunctorSource(arity, self.math), dict[object, int]()

        def number_of(leaf: PlacedLeaf) -> int:
            key = leaf.spec.flags, _stored_dtypes(leaf), _in_place(leaf)
            if key not in numbers:
                numbers[key] = code.add(self.op.variants[key[0]], *key[1:])
            return numbers[key]

        if max(number_of(leaf) for batch in batches for leaf in batch) > _MAX_FLAGS:
            raise _TooManyMixes(f"the leaves have more than {_MAX_FLAGS + 1} mixes of dtypes")
        # The handler makes a leaf of each row of a positional call.
        rows = math.prod(batches[0][0].first.aval.shape[: self.batch_rank * self.is_positional])
        machine = targets.Machine.of(target)
        large = any(
            targets.needs_large_kernel(machine, rows * len(x), elementwise_lowering.pointers(x))
            for x in batches
        )
        common = _compiled(machine, arity, code, positional=self.is_positional, large=large)
        sums = {adder_kind(x): x for own in self.leaves for x in getattr(own.matrices, "sums", ())}
        adder = _adder(machine, self.math, sums, large=large) if sums else {}

        def of_call(leaves: Sequence[PlacedLeaf]) -> dict[str, Any]:
            own = {"flags": list(map(number_of, leaves)), **common}
            matrices = [leaf.spec.matrices for leaf in leaves if leaf.spec.matrices]
            return own | {"tiled": Tiled(matrices, on_host, adder)} if matrices else own

        on_host = targets.compiler_for(machine).is_for_the_host
        return of_call

    def lower(self, target: Target, operands: Sequence[Operand]) -> list[ir.Value]:
        try:
            return super().lower(target, operands)
        except CompilerError as error:
            hosts.fall_back(ORIGINAL_RUNS, str(error), is_generated=True)
            return emit_reference(target.ctx, self, operands, str(error))
        except _TooManyMixes as error:
            reporting.warn_once(f"{ORIGINAL_RUNS}, because {error}.")
            return emit_reference(target.ctx, self, operands, str(error))


def _compiled(
    machine: targets.Machine,
    arity: source.Arity,
    code: source.FunctorSource,
    *,
    positional: bool,
    large: bool,
) -> dict[str, Any]:
    return {
        "arrays": arity.arrays,
        "scalars": arity.columns,
        "terms": arity.terms,
        "fold": arity.fold,
        "positional": int(positional),
        **building.build(targets.compiler_for(machine), code.text(), large=large),
    }


def _adder(
    machine: targets.Machine, math: np.dtype, sums: Mapping[str, AxisSum], *, large: bool
) -> dict[str, Any]:
    """The kernel that adds up partial sums of these kinds, and its flags for each."""
    arity, flags = source.Arity(arrays=1, scalars=1, sums=0, maxima=0), {}
    code = source.FunctorSource(arity, math)
    for kind, each in sorted(sums.items()):
        dtype = np.dtype(each.dtype)
        access = Access.FULL, Access.COLUMN_SUMS | Access.MAXIMA * each.is_max
        variant = Variant((Instruction("array", (), dtype),), (0,), (), (), (), (), False, access)
        flags[kind] = code.add(variant, [dtype, dtype], ())
    return _compiled(machine, arity, code, positional=True, large=large) | {"flags": flags}


def _stored_dtypes(leaf: PlacedLeaf) -> tuple[Any, ...]:
    """The dtype in memory of each slot, or None where the leaf does not use it."""
    pairs = zip(leaf.operands, leaf.result_avals, strict=True)
    avals = [aval for x, result in pairs for aval in (x.aval if x else None, result)]
    dtypes = [aval.dtype if aval else None for aval in avals]
    for slot, window in leaf.spec.windows:
        dtypes[slot] = source.PER_BLOCK if window.per_block else window.dtype
    for each in getattr(leaf.spec.matrices, "sums", ()):
        dtypes[output_slot(each.array)] = np.dtype(each.dtype)
    return tuple(dtypes)


def _in_place(leaf: PlacedLeaf) -> frozenset[int]:
    windows = dict(leaf.spec.windows)

    def rewrites_its_window(array: int) -> bool:
        read = windows.get(input_slot(array))
        return read is not None and read == windows.get(output_slot(array))

    return frozenset(
        a for a, alias in enumerate(leaf.aliases) if alias == a or rewrites_its_window(a)
    )
