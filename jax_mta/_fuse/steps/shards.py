"""Refuses a step that would take a shard of a matrix for the whole.

Without `check_vma`, types do not say which shards differ between devices, but the `in_specs` do. A
call that needs whole matrices lists them in `whole_matrices`, each with its operands.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jax_mta._base import sharding
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind, shape_of
from jax_mta._fuse.steps.walking import Walk
from jax_mta._launch.elementwise_types import CallSpec
from jax_mta._launch.primitive import is_our_call


class _Shard(NamedTuple):
    """Axes count from the end, as a pmap, a scan and a vmap change only the first ones."""

    cuts: frozenset[tuple[int, str]] = frozenset()  # Each axis that is cut, and by which mesh axis.
    # If it comes from work on whole matrices: their name, and how many axes they have.
    matrices: frozenset[tuple[str, int]] = frozenset()


def problem(jaxpr: Jaxpr) -> str | None:
    search = _Search()
    search.follow(jaxpr, [])
    return next(iter(search.problems), None)


class _Search(Walk[_Shard]):
    def __init__(self) -> None:
        self.problems: list[str] = []

    def unknown(self, constant: object = None) -> _Shard:
        return _Shard()

    def one_of(self, cases: Sequence[_Shard]) -> _Shard:
        return _Shard(*(frozenset().union(*part) for part in zip(_Shard(), *cases, strict=True)))

    def equation(self, eqn: JaxprEqn, args: list[_Shard]) -> Sequence[_Shard]:
        name, call = eqn.primitive.name, eqn.params["call"] if is_our_call(eqn) else None
        if name == "shard_map":
            self.inside(eqn, list(_entered(eqn, args)))
            return []
        if name == "reduce_scatter" and eqn.params["tiled"] and eqn.params["axis_size"] > 1:
            axis = eqn.params["scatter_dimension"] - len(shape_of(eqn.outvars[0]))
            return [_Shard(frozenset((axis, str(x)) for x in eqn.params["axis_name"]))]
        if call and hasattr(call, "whole_matrices"):
            return [self._matrices(eqn, args, *each) for each in call.whole_matrices()]
        if (results := self.inside(eqn, args)) is not None:
            return results
        if not any(cuts or matrices for cuts, matrices in args):
            return []
        if isinstance(call, CallSpec):
            leaves = zip(call.split_operands(args)[1], call.leaves, strict=True)
            joined = [(self.one_of([x for x in own if x]), spec) for own, spec in leaves]
            return [shard for shard, spec in joined for _ in range(sum(spec.wanted))]
        if equations.only_moves(eqn):
            return args
        if name == "transpose":
            order = eqn.params["permutation"]
            moved = (
                (order.index(len(order) + a) - len(order), x)
                for a, x in args[0].cuts
                if -a <= len(order)
            )
            kept = (x for x in args[0].matrices if min(order[-x[1] :]) == len(order) - x[1])
            return [_Shard(frozenset(moved), frozenset(kept))]
        if name == "reshape":
            return [_reshaped(args[0], shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]))]
        if equations.kind_of(eqn) is not Kind.FUSABLE and name not in ("slice", "dynamic_slice"):
            return []
        shape = shape_of(eqn.outvars[0])
        result = self.one_of(
            [_kept(x, shape_of(of), shape) for x, of in zip(args, eqn.invars, strict=True)]
        )
        if name in ("add", "sub"):  # That is how a parameter meets its update.
            self._check(result, shape)
        return [result]

    def _matrices(
        self, eqn: JaxprEqn, args: list[_Shard], name: str, operands: Sequence[int], rank: int
    ) -> _Shard:
        own = frozenset({(name, rank)} if rank else ())
        shard = self.one_of([args[index] for index in operands])._replace(matrices=own)
        self._check(shard, shape_of(eqn.invars[operands[0]]))
        return shard

    def _check(self, shard: _Shard, shape: sharding.Shape) -> None:
        for name, rank in sorted(shard.matrices):
            if axes := {mesh_axis for axis, mesh_axis in shard.cuts if -axis <= rank}:
                self.problems.append(f"{name}: {sharding.holds_shards(shape, axes)}")


def _entered(eqn: JaxprEqn, args: list[_Shard]) -> Iterator[_Shard]:
    """The shards that a shard_map gives its body."""
    sizes = eqn.params["mesh"].shape
    for shard, spec, atom in zip(args, eqn.params["in_specs"], eqn.invars, strict=True):
        entries = enumerate(spec, -len(shape_of(atom)))
        cuts = {
            (axis, str(x)) for axis, of in entries for x in sharding.axes_of([of]) if sizes[x] > 1
        }
        yield _Shard(shard.cuts | cuts)


def _reshaped(shard: _Shard, old: sharding.Shape, new: sharding.Shape) -> _Shard:
    """A cut goes to the axis that its own begins in. One of a single element may be a pmap's."""
    kept = _kept(shard, old, new)
    long = ((axis, x) for axis, x in shard.cuts if -axis <= len(old) and old[axis] > 1)
    ends = [math.prod(new[: axis + 1]) for axis in range(len(new))]
    moved = {(bisect.bisect(ends, math.prod(old[:axis])) - len(new), x) for axis, x in long}
    return kept._replace(cuts=kept.cuts | moved)


def _kept(shard: _Shard, old: sharding.Shape, new: sharding.Shape) -> _Shard:
    """What still holds of the last axes."""
    return _Shard(
        frozenset(x for x in shard.cuts if old[x[0] :] == new[x[0] :] and -x[0] <= len(new)),
        frozenset(x for x in shard.matrices if old[-x[1] :] == new[-x[1] :]),
    )
