"""Classifies the equations of a step."""

import enum
import functools
import weakref

from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_mta._base.dtypes import DTYPE_CODES
from jax_mta._base.sharding import Shape
from jax_mta._fuse import jaxprs, reading
from jax_mta._fuse.concatenation import keeps_order
from jax_mta._fuse.graph import ancestors
from jax_mta._ir.operations import OPERATIONS


class Kind(enum.Enum):
    FUSABLE = "elementwise work and whole-leaf reductions, or one of our own calls"
    CONCATENATION = "a ravel or a concatenation, which a reduction can look through"
    BROADCAST = "makes a larger array, which XLA never writes out"
    OTHER = "any other computation"
    PINNED = "has effects, loops or runs other code, and so has to stay as it is"


def shape_of(atom: jaxprs.Atom) -> Shape:
    return getattr(atom.aval, "shape", ())


def is_array(atom: jaxprs.Atom) -> bool:
    return getattr(atom.aval, "size", 1) != 1


def is_model(eqn: JaxprEqn) -> bool:
    """Whether it is under a derivative. JAX records its transformations in the name stack."""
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
    narrow, wide = (aval.dtype for aval in jaxprs.avals(eqn.invars, eqn.outvars))
    return {narrow, wide} <= DTYPE_CODES.keys() and narrow.itemsize < wide.itemsize


def broadcasts(eqn: JaxprEqn) -> bool:
    """Whether it is elementwise work outside the model on arrays of several shapes."""
    shapes = {shape_of(atom) for atom in eqn.invars if is_array(atom)}
    return eqn.primitive.name in OPERATIONS and len(shapes) > 1 and not is_model(eqn)


def only_moves(eqn: JaxprEqn) -> bool:
    """Whether each result equals the matching operand, perhaps on other devices or in a layout."""
    names = "device_put", "sharding_constraint", "layout_constraint", "optimization_barrier"
    return eqn.primitive.name in names


class Classifier:
    """Gives an equation's kind. It caches, as most equations repeat for each leaf."""

    def __init__(self) -> None:
        self._known: dict[object, Kind] = {}

    def __call__(self, eqn: JaxprEqn) -> Kind:
        key = eqn.primitive, eqn.ctx, *(atom.aval for atom in eqn.invars), *eqn.params.items()
        if key not in self._known:
            self._known[key] = _kind(eqn)
        return self._known[key]


def _kind(eqn: JaxprEqn) -> Kind:
    bodies = list(jaxprs_in_params(eqn.params))
    is_static = all(map(_has_a_fixed_shape, jaxprs.avals(eqn.invars, eqn.outvars)))
    if eqn.effects or not is_static or any(map(has_backward_pass, bodies)):
        return Kind.PINNED
    if is_ours(eqn):
        return Kind.FUSABLE
    reader = reading.Reader(jaxprs.avals(eqn.invars), inline_builtins=True)
    if reading.is_understood(ancestors(reader.equation(eqn, list(reader.inputs)))):
        return Kind.FUSABLE
    if keeps_order(eqn):
        return Kind.CONCATENATION
    if eqn.primitive.name == "broadcast_in_dim":
        return Kind.BROADCAST
    eqns = [eqn, *jaxprs.all_eqns(*bodies)]
    return Kind.PINNED if any(map(reading.must_run_as_written, eqns)) else Kind.OTHER


@functools.lru_cache(maxsize=4096)
def _has_a_fixed_shape(aval: object) -> bool:
    return isinstance(aval, ShapedArray) and all(type(n) is int for n in aval.shape)
