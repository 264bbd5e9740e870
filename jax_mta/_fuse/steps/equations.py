"""What kind of work one equation of a step is."""

import enum
import functools
import weakref
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._fuse import jaxprs, reading
from jax_mta._fuse.concatenation import keeps_order
from jax_mta._fuse.graph import ancestors
from jax_mta._ir.operations import OPERATIONS


class Kind(enum.Enum):
    FUSABLE = "elementwise work and whole-leaf reductions, or one of our own calls"
    JOIN = "a ravel or a concatenation, which a reduction can see through"
    BROADCAST = "makes a larger array, which XLA never writes out"
    PLAIN = "any other computation"
    FOREIGN = "has effects, loops or runs other code, and so has to stay as it is"


def is_array(atom: Any) -> bool:
    return getattr(atom.aval, "size", 1) != 1


def is_model(eqn: JaxprEqn) -> bool:
    """Whether it is differentiated. JAX notes its transformations in each equation's name."""
    return "jvp(" in str(eqn.source_info.name_stack)


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether it is a part of a backward pass, or has one inside."""
    is_transposed = "transpose(" in str(eqn.source_info.name_stack)
    return is_transposed or any(map(has_backward_pass, jaxprs_in_params(eqn.params)))


_backward_passes: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def has_backward_pass(jaxpr: Jaxpr) -> bool:
    if jaxpr not in _backward_passes:
        _backward_passes[jaxpr] = any(map(is_backward, jaxpr.eqns))
    return _backward_passes[jaxpr]


def is_ours(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith("jax_mta")


def is_upcast(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return False
    narrow, wide = (atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
    return {narrow, wide} <= DTYPE_CODES.keys() and narrow.itemsize < wide.itemsize


def broadcasts(eqn: JaxprEqn) -> bool:
    """Whether it is elementwise work outside the model on arrays of several shapes."""
    shapes = {getattr(atom.aval, "shape", ()) for atom in eqn.invars if is_array(atom)}
    return eqn.primitive.name in OPERATIONS and len(shapes) > 1 and not is_model(eqn)


def only_moves(eqn: JaxprEqn) -> bool:
    """Whether each result is the operand in its place, perhaps somewhere else."""
    names = "device_put", "sharding_constraint", "layout_constraint", "optimization_barrier"
    return eqn.primitive.name in names


class Classifier:
    """Remembers its answers, as most equations come once for each leaf."""

    def __init__(self) -> None:
        self._known: dict[Any, Kind] = {}

    def __call__(self, eqn: JaxprEqn) -> Kind:
        key = eqn.primitive, eqn.ctx, *(atom.aval for atom in eqn.invars), *eqn.params.items()
        if key not in self._known:
            self._known[key] = _kind(eqn)
        return self._known[key]


def _kind(eqn: JaxprEqn) -> Kind:
    if eqn.effects or not all(
        map(_has_a_fixed_shape, (x.aval for x in (*eqn.invars, *eqn.outvars)))
    ):
        return Kind.FOREIGN
    if any(map(has_backward_pass, jaxprs_in_params(eqn.params))):
        return Kind.FOREIGN
    if is_ours(eqn):
        return Kind.FUSABLE
    reader = reading.Reader([atom.aval for atom in eqn.invars], opens=True)
    if reading.is_understood(ancestors(reader.equation(eqn, list(reader.inputs)))):
        return Kind.FUSABLE
    if keeps_order(eqn):
        return Kind.JOIN
    if eqn.primitive.name == "broadcast_in_dim":
        return Kind.BROADCAST
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxprs.nested(jaxpr))
    eqns = [eqn, *(each for jaxpr in inner for each in jaxpr.eqns)]
    return Kind.FOREIGN if any(map(reading.is_foreign, eqns)) else Kind.PLAIN


@functools.lru_cache(maxsize=4096)
def _has_a_fixed_shape(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and all(type(n) is int for n in aval.shape)
