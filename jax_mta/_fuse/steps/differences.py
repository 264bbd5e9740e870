"""Refuses a step that changes the updates of master weights or of stochastic rounding.

Such an update is the difference between two rounded parameters, and the true step is already in the
state. Half of one last bit rounds to nothing, so a scaled update may never move its parameter.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jax_mta._fuse import accounting, jaxprs
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind
from jax_mta._fuse.steps.walking import Walk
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
    is_param: bool = False
    is_flag: bool = False  # All of its elements are 0 or 1.
    is_zero: bool = False
    parts: Sequence["_Value"] = ()


def problem(jaxpr: Jaxpr) -> str | None:
    if not any(eqn.primitive is difference for eqn in jaxprs.all_eqns(jaxpr)):
        return None
    search = _Search()
    results = search.follow(jaxpr, [_Value() for _ in jaxpr.invars])
    search.intact.update(each.difference for each in results if not each.change)
    # A result in a parameter's dtype is a new parameter, which other code is free to change.
    pairs = zip(results, jaxprs.avals(jaxpr.outvars), strict=True)
    returned = (x for x, aval in pairs if x.change and aval.dtype.itemsize > 2)
    changes = [*search.changes, *(x.change for x in returned if x.difference not in search.intact)]
    if not changes or not changes[0]:
        return None
    return (
        "jax_mta: the updates of an optimizer with master_weights or stochastic_rounding are "
        f"changed by {changes[0].primitive.name} in {accounting.place(changes[0])}. That would "
        "miss the masters, and the parameters may never move. Make the change a link of a chain, "
        "and give the option to all of it: jax_mta.fuse(optax.chain(...), master_weights=True)."
    )


class _Search(Walk[_Value]):
    def __init__(self) -> None:
        self.changes: list[JaxprEqn] = []  # Those that have reached a parameter.
        self.intact: set[JaxprEqn | None] = set()  # The differences that are used as they are.

    def unknown(self, literal: Literal | None = None) -> _Value:
        number = literal.val if literal and not np.ndim(literal.val) else np.nan
        return _Value(is_flag=bool(number in (0, 1)), is_zero=bool(number == 0))

    def one_of(self, cases: Sequence[_Value]) -> _Value:
        """The one that is the most of a danger."""
        return max(
            cases, key=lambda x: (bool(x.change), bool(x.difference), not x.is_zero, not x.is_flag)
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
        # A guard or a mask only drops an update, and leaves the master within its last bit.
        if name == "select_n" and all(x.difference or x.is_zero for x in args[1:]):
            return [self.one_of(args[1:])]
        if name == "mul" and any(each.is_flag for each in args) and updates:
            return updates
        if not updates or equations.gives_sums(eqn) or equations.kind_of(eqn) is Kind.REDUCTION:
            return []
        update = self.one_of(updates)
        if name in ("add", "sub") and any(each.is_param for each in args):
            if update.change or name == "sub":
                self.changes.append(update.change or eqn)
            self.intact.add(update.difference)
            return []
        return [_Value(update.difference, update.change or eqn)] * len(eqn.outvars)
