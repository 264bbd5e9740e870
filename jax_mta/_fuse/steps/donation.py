"""Pairs each donated argument with the result that our kernels write into it.

JAX pairs them by shape and order alone. A wrong pair would cost a copy of both arrays.
"""

import collections
from collections.abc import Mapping, Sequence

from jax.extend.core import Jaxpr
from jax.extend.mlir import ir

from jax_mta._ir import jaxprs

_ALIAS, _DONOR = "tf.aliasing_output", "jax.buffer_donor"
# What keeps two arrays of one type on one device from sharing a buffer, each with its default.
_KINDS = ("mhlo.memory_kind", '"device"'), ("mhlo.layout_mode", '"default"')


def in_order(jaxpr: Jaxpr, donated: Sequence[bool]) -> dict[int, int]:
    """The argument that JAX or XLA gives to each result."""
    free = collections.defaultdict[object, collections.deque[int]](collections.deque)
    for index, atom in enumerate(jaxpr.invars):
        free[type_of(atom)].extend([index] * bool(donated[index]))
    queues = enumerate(free[type_of(atom)] for atom in jaxpr.outvars)
    return {result: queue.popleft() for result, queue in queues if queue}


def type_of(atom: jaxprs.Atom) -> object:
    return getattr(atom.aval, "shape", None), getattr(atom.aval, "dtype", None)


def pair_anew(module: ir.Module, jaxpr: Jaxpr, wanted: Mapping[int, int]) -> None:
    """`wanted` has the argument for each result. Only arrays that are alike in all else trade."""
    main = ir.SymbolTable(module.operation)["main"]
    if not all(name in main.attributes for name in ("arg_attrs", "res_attrs")):
        return
    arguments, results = (
        [
            {x.name: x.attr for x in ir.DictAttr(each)}  # type: ignore[attr-defined]
            for each in ir.ArrayAttr(main.attributes[name])
        ]
        for name in ("arg_attrs", "res_attrs")
    )
    holders = {ir.IntegerAttr(x[_ALIAS]).value: i for i, x in enumerate(arguments) if _ALIAS in x}

    def are_alike(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
        return all(
            str(first.get(name, usual)) == str(second.get(name, usual)) for name, usual in _KINDS
        )

    for result, argument in wanted.items():
        if type_of(jaxpr.outvars[result]) != type_of(jaxpr.invars[argument]):
            continue
        # Tokens and constants come before the jaxpr's own.
        result += len(results) - len(jaxpr.outvars)
        argument += len(arguments) - len(jaxpr.invars)
        own, holder = arguments[argument], holders.get(result)
        held = ir.IntegerAttr(own[_ALIAS]).value if _ALIAS in own else None
        if holder is not None and are_alike(own, arguments[holder]):
            other = arguments[holder]
            mine, theirs = (
                {x: each.pop(x) for x in (_ALIAS, _DONOR) if x in each} for each in (own, other)
            )
            own.update(theirs)
            other.update(mine)
            holders |= {result: argument} if held is None else {held: holder, result: argument}
        elif holder is None and held is not None and are_alike(results[held], results[result]):
            own[_ALIAS] = ir.IntegerAttr.get(ir.IntegerAttr(own[_ALIAS]).type, result)
            holders[result] = holders.pop(held)
    with module.context:
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, arguments)))
