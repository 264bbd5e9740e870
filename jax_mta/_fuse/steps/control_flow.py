"""Looks for an optimizer inside a step's loops, branches, calls and `shard_map`s."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jax_mta._fuse.marks import Mark
from jax_mta._fuse.steps import equations, slicing
from jax_mta._fuse.steps.buffers import ArgumentBuffers
from jax_mta._fuse.steps.equations import Kind, shape_of
from jax_mta._fuse.steps.lineage import Lineage, Provenance
from jax_mta._fuse.steps.scope import Argument, Scope
from jax_mta._fuse.steps.slicing import OptimizerSlice
from jax_mta._ir import jaxprs
from jax_mta._ir.jaxprs import Atom
from jax_mta._launch.dataflow.ownership import Owner

# A jaxpr, and for each result that takes the buffer of an argument, that one's index.
Rewritten = tuple[Jaxpr, dict[int, int]]

# The bodies that take an equation's last operands, and give its results.
_BODY_PARAMETERS = {
    "cond": "branches",
    "while": "body_jaxpr",
    **dict.fromkeys(["jit", "remat2", "scan", "shard_map"], "jaxpr"),
    "closed_call": "call_jaxpr",
}


class Bodies:
    """Rewrites those of a scope's equations."""

    def __init__(
        self,
        outer: Scope,
        optimizer: OptimizerSlice,
        buffers: ArgumentBuffers,
        rewrite: Callable[[Scope], Rewritten],
    ) -> None:
        self._outer, self._optimizer, self._buffers, self._rewrite = (
            outer,
            optimizer,
            buffers,
            rewrite,
        )

    def rewritten(self, eqn: JaxprEqn, position: int) -> JaxprEqn:
        """Returns `eqn` itself if none of its bodies changes."""
        mark, aliases = self._optimizer.mark(eqn), dict[int, int]()
        bodies = list(jaxprs_in_params(eqn.params))
        is_searched = mark and eqn not in self._optimizer.lineages.kinds
        if not bodies or not (is_searched or equations.content_of(*bodies).is_ours):
            return eqn

        def new_value(parameter: str, old: Any) -> Any:
            if type(old) is tuple:
                return tuple(new_value(parameter, each) for each in old)
            if not isinstance(old, Jaxpr | ClosedJaxpr):
                return old
            body = jaxprs.unclosed(old)
            if parameter == _BODY_PARAMETERS.get(eqn.primitive.name):
                new, own = self._rewrite(self._scope(eqn, body, position))
                first = len(eqn.invars) - len(body.invars)
                aliases.update((result, first + index) for result, index in own.items())
            else:
                unknown = dict.fromkeys([*body.constvars, *body.invars], Argument())
                new, _ = self._rewrite(
                    Scope(
                        body,
                        unknown,
                        self._outer.compiler_problem,
                        is_on_a_mesh=self._outer.is_on_a_mesh,
                    )
                )
            return old if new is body else new if old is body else old.replace(jaxpr=new)

        params = {name: new_value(name, old) for name, old in eqn.params.items()}
        self._buffers.note(eqn.invars, eqn.outvars, aliases)
        is_same = all(a is b for a, b in zip(jaxprs_in_params(params), bodies, strict=True))
        return eqn if is_same else eqn.replace(params=params)

    def _scope(self, eqn: JaxprEqn, body: Jaxpr, position: int) -> Scope:
        """Carries what is known about the operands and the results into the body."""
        outer, buffers, name = self._outer, self._buffers, eqn.primitive.name
        operands = eqn.invars[len(eqn.invars) - len(body.invars) :]
        arguments = dict.fromkeys(body.constvars, Argument())
        for var, operand in zip(body.invars, operands, strict=True):
            lineage = self._optimizer.lineages.of(operand)
            source = outer.arguments.get(lineage.base) if lineage.base else None
            lineage = lineage if lineage.origins else Lineage(Provenance.ARGUMENT)
            arguments[var] = Argument(
                source.name if source else "", buffers.owner(operand, position), lineage
            )
        mark = Mark.NONE if equations.is_model(eqn) else self._optimizer.mark(eqn)
        scope = outer._replace(jaxpr=body, arguments=arguments, mark=mark)
        if name in ("scan", "while"):
            return self._of_loop(scope, _carry(eqn, body, operands))
        partners = buffers.partners(operands, eqn.outvars)
        fusible = (i for i, var in enumerate(eqn.outvars) if not buffers.is_stored(var))
        if name == "shard_map":
            manual = frozenset(
                eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ()))
            )
            tracked = manual if eqn.params["check_vma"] else frozenset()
            scope = scope._replace(manual_axes=manual, tracked=tracked)
        return scope._replace(
            partners={result: body.invars[index] for result, index in partners.items()},
            fusible_results=() if name == "cond" else set(fusible),
            differentiates=self._optimizer.differentiates,
        )

    def _of_loop(self, scope: Scope, carry: Sequence[Any]) -> Scope:
        # Any operand of a loop counts as an argument: an earlier loop may have trained it.
        arguments = {var: Argument(known.name) for var, known in scope.arguments.items()}
        arguments |= {var: arguments[var]._replace(owner=Owner.CARRIED) for var in carry}
        # A loop within an update is its own algorithm, such as Newton-Schulz or a line search.
        is_training = Mark.STEP in scope.mark and self._is_training(scope.jaxpr)
        return scope._replace(
            arguments=arguments,
            partners=dict(enumerate(carry)),
            fusible_results=(),
            mark=Mark.STEP if is_training else Mark.NONE,
            is_in_an_update=Mark.UPDATE in scope.mark or scope.is_in_an_update,
            differentiates=False,
            is_loop=True,
        )

    def _is_training(self, body: Jaxpr) -> bool:
        """Tells a loop that applies gradients from one over layers or an environment's steps."""
        content = equations.content_of(body)
        if (
            content.has_backward_pass
            or content.is_ours
            or any(map(slicing.applies_updates, body.eqns))
        ):
            return True
        kinds = set(map(equations.kind_of, body.eqns))
        return not self._optimizer.differentiates and kinds.isdisjoint({Kind.OTHER, Kind.PINNED})


def _carry(eqn: JaxprEqn, body: Jaxpr, operands: Sequence[Atom]) -> Sequence[Any]:
    """The body's carry. It comes just before the scanned arrays, which lose an axis inside."""

    def count_scanned(outside: Iterable[Atom], inside: Iterable[Atom]) -> int:
        return sum(shape_of(a) != shape_of(b) for a, b in zip(outside, inside, strict=True))

    end = len(body.invars) - count_scanned(operands, body.invars)
    count = len(body.outvars) - count_scanned(eqn.outvars, body.outvars)
    return body.invars[end - count : end]
