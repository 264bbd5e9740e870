"""Inlines the calls that may hold the optimizer, or a part of it, so that it can be seen whole."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps import equations
from jax_mta._ir import jaxprs
from jax_mta._ir.jaxprs import Atom
from jax_mta._launch.primitive import is_moved_to_host


def inline_calls(jaxpr: Jaxpr, mark: Mark) -> Jaxpr:
    """XLA inlines such calls too, so this changes nothing in the compiled program."""
    eqns: list[JaxprEqn] = []
    outvars = _copy(jaxpr, eqns, mark)
    return jaxpr.replace(eqns=eqns, outvars=outvars)


def _copy(
    jaxpr: Jaxpr, eqns: list[JaxprEqn], mark: Mark, call: JaxprEqn | None = None
) -> list[Atom]:
    """Appends the equations of the step, or of the body of `call`, and returns its outputs."""
    args = call.invars[len(call.invars) - len(jaxpr.invars) :] if call else jaxpr.invars
    renamed: dict[Var, Atom] = dict(zip(jaxpr.invars, args, strict=True))

    def rename(atoms: Sequence[Atom]) -> list[Atom]:
        return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    for old in jaxpr.eqns:
        invars = rename(old.invars)
        eqn = old if invars == old.invars else old.replace(invars=invars)
        if call:  # A body gets new variables, as it may be called twice.
            outvars = [type(var)(var.aval) for var in eqn.outvars]
            names = call.source_info.name_stack + eqn.source_info.name_stack
            eqn = eqn.replace(
                outvars=outvars, source_info=eqn.source_info.replace(name_stack=names)
            )
        if body := _body_to_inline(eqn, mark):
            renamed.update(zip(old.outvars, _copy(body, eqns, mark, eqn), strict=True))
        else:
            renamed.update(zip(old.outvars, eqn.outvars, strict=True) if call else ())
            eqns.append(eqn)
    return rename(jaxpr.outvars)


def _body_to_inline(eqn: JaxprEqn, mark: Mark) -> Jaxpr | None:
    name, params = eqn.primitive.name, eqn.params
    if name not in ("jit", "cond") or equations.is_model(eqn) or is_moved_to_host(eqn.ctx):
        return None
    closed = None
    if name == "cond":  # optax.MultiSteps has one whose predicate is a constant.
        if isinstance(index := eqn.invars[0], Literal) and not params.get("branches_platforms"):
            closed = params["branches"][int(index.val)]
    elif not jaxprs.has_shardings(eqn) and not params.get("compiler_options_kvs"):
        closed = params["jaxpr"] if _may_hold_a_part(eqn, mark | equations.mark_of(eqn)) else None
    return None if closed is None or closed.consts else closed.jaxpr


def _may_hold_a_part(jit: JaxprEqn, mark: Mark) -> bool:
    content = equations.content_of(jaxprs.unclosed(jit.params["jaxpr"]))
    if content.is_ours or (mark and content.has_backward_pass):
        return True
    # The jitted functions of jax.numpy have one result, and are classified as a whole.
    return len(jit.outvars) > 1 and bool(mark or equations.kind_of(jit) is equations.Kind.FUSABLE)
