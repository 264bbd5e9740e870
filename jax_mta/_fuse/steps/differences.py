"""Refuses a step that changes the updates of master weights or of stochastic rounding.

Such an update is the difference between two rounded parameters, and the true step is already in the
state. Half of one last bit rounds to nothing, so a scaled update may never move its parameter.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jax_mta._fuse import accounting
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind
from jax_mta._fuse.steps.walking import Walk
from jax_mta._ir import jaxprs
from jax_mta._ir.intrinsics import difference

_KEEPING = {
    *("convert_element_type", "copy", "stop_gradient", "name", "pvary", "jax_mta_label", "reshard"),
    *("reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "split", "concatenate"),
    *("dynamic_slice", "all_gather", "all_gather_invariant"),
}


@dataclasses.dataclass(eq=False)
class _Value:
    """What is known of an array. Arrays with the same elements share one."""

    difference: JaxprEqn | None = None  # The update that it is computed from.
    change: JaxprEqn | None = None  # The first equation that has changed that update.
    is_applied: bool = False  # That update has been added to its parameter.
    mixed: JaxprEqn | None = None  # The one that has then blended it with the old parameter.
    decayed: JaxprEqn | None = None  # The one that has added it to a multiple of that.
    is_param: bool = False  # It is the old parameter, or a multiple of it.
    is_scaled: bool = False
    is_flag: bool = False  # All of its elements are 0 or 1.
    is_zero: bool = False
    is_one: bool = False
    parts: Sequence["_Value"] = ()


def problem(jaxpr: Jaxpr, consts: Sequence[object]) -> str | None:
    if not any(eqn.primitive is difference for eqn in jaxprs.all_eqns(jaxpr)):
        return None
    results = _Search().follow(jaxpr, [], consts)
    intact = {each.difference for each in results if not each.change}
    # Other code is free to log a changed update, or to probe with it, beside the true step.
    changes = [
        x.change
        for x, aval in zip(results, jaxprs.avals(jaxpr.outvars), strict=True)
        if x.change and (x.is_applied if aval.dtype.itemsize == 2 else x.difference not in intact)
    ]
    # In f32, an update with a decay is still an update, and no new parameter.
    pairs = zip(results, jaxprs.avals(jaxpr.outvars), strict=True)
    doubts = [
        (x, x.mixed or (x.decayed if aval.dtype.itemsize > 2 else None))
        for x, aval in pairs
        if x.difference
    ]
    stepped = {x.difference for x, doubt in doubts if x.is_applied and not (x.change or doubt)}
    changes += (doubt for x, doubt in doubts if doubt and x.difference not in stepped)
    if not changes:
        return None
    return (
        "jax_mta: the updates of an optimizer with master_weights or stochastic_rounding are "
        f"changed by {accounting.described(changes[0])}. That would "
        "miss the masters, and the parameters may never move. Make the change a part of a chain, "
        "and give the option to all of it: jax_mta.fuse(optax.chain(...), master_weights=True)."
    )


class _Search(Walk[_Value]):
    def unknown(self, constant: Any = None) -> _Value:
        is_unknown = constant is None or isinstance(constant, jax.core.Tracer)
        if is_unknown or not getattr(constant, "is_fully_addressable", True):
            return _Value()
        is_a_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.extended)
        known = 2 if is_a_key else np.asarray(constant)
        is_flag = bool(np.all((known == 0) | (known == 1)))
        return _Value(is_flag=is_flag, is_zero=not np.any(known), is_one=bool(np.all(known == 1)))

    def one_of(self, cases: Sequence[_Value]) -> _Value:
        """The one that is the most of a danger."""
        return max(
            cases,
            key=lambda x: (
                bool(x.change or x.mixed),
                bool(x.difference),
                not x.is_zero,
                not x.is_flag,
            ),
        )

    def equation(self, eqn: JaxprEqn, args: list[_Value]) -> Sequence[_Value]:
        name, updates = eqn.primitive.name, [each for each in args if each.difference]
        if eqn.primitive is difference:
            pending = [args[1]]
            while pending:
                (param := pending.pop()).is_param = True
                pending += param.parts
            return [_Value(eqn)]
        if (results := self.inside(eqn, args)) is not None:
            return results
        if equations.only_moves(eqn):
            return args
        if name == "convert_element_type" and jaxprs.avals(eqn.invars)[0].dtype == bool:
            return [_Value(is_flag=True)]
        if name in _KEEPING:
            joined = self.one_of(updates) if updates else _Value(parts=args)
            return [joined if name == "concatenate" else args[0]] * len(eqn.outvars)
        if name == "sub" and args[0].is_one and args[1].is_flag:
            return [_Value(is_flag=True)]
        # A guard or a mask only drops an update, and leaves the master within its last bit.
        if name in ("select_n", "scatter"):
            cases = args[1:] if name == "select_n" else args[::2]
            updates = [each for each in cases if each.difference]
            if all(x.difference or x.is_zero for x in cases):
                return [self.one_of(cases)]
        if name == "mul" and any(each.is_flag for each in args) and updates:
            return updates
        if equations.gives_sums(eqn) or equations.kind_of(eqn) is Kind.REDUCTION:
            return []
        if not updates:
            is_scaled = name in ("mul", "div", "sub") and any(each.is_param for each in args)
            return [_Value(is_param=True, is_scaled=True)] * is_scaled
        update = self.one_of(updates)
        if name in ("add", "sub", "scatter-add") and any(each.is_param for each in args):
            change = update.change or (eqn if name == "sub" and not update.is_applied else None)
            mixed = eqn if update.is_applied else None
            decayed = eqn if any(each.is_scaled for each in args) else None
            return [_Value(update.difference, change, True, mixed, decayed)]
        # Other code is free to change a new parameter.
        change = update.change or (None if all(x.is_applied for x in updates) else eqn)
        return [_Value(update.difference, change, update.is_applied, update.mixed)] * len(
            eqn.outvars
        )
