"""Follows the buffers of a step's arguments through it, and tells who may overwrite what."""

from collections.abc import Mapping, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import Kind
from jax_mta._fuse.steps.scope import Scope
from jax_mta._ir.jaxprs import Atom, variables
from jax_mta._ir.operations import is_barrier
from jax_mta._launch.dataflow.ownership import Owner


class ArgumentBuffers:
    """`sequence` has the scope's equations and programs, and a *position* is an index into it."""

    def __init__(
        self, scope: Scope, sequence: Sequence[JaxprEqn | Jaxpr], kinds: Mapping[JaxprEqn, Kind]
    ) -> None:
        self._viewed: dict[Var, Var] = {}  # What a reshape or the like is a view of.
        self._last_reads: dict[Var, int] = {}
        self._stored: set[Var] = set()  # Some reader needs these in memory.
        moved = set[Var]()
        for position, each in enumerate(sequence):
            read = [self._base(var) for var in variables(each.invars)]
            self._last_reads |= dict.fromkeys(read, position)
            if isinstance(each, Jaxpr):  # XLA would see through a sharding constraint.
                self._stored.update(self._base(x) for x in each.invars if x not in moved)
            elif equations.is_a_view(each):
                pairs = zip(each.outvars, each.invars, strict=False)
                self._viewed |= {new: self._base(old) for new, old in pairs if isinstance(old, Var)}
                moved.update(each.outvars)
            elif each not in kinds or is_barrier(each):
                self._stored.update(read)

        results = {
            i: self._base(x) for i, x in enumerate(scope.jaxpr.outvars) if isinstance(x, Var)
        }
        self._last_reads |= dict.fromkeys(results.values(), len(sequence))
        self._stored.update(x for i, x in results.items() if i not in scope.fusible_results)
        self._partners = {results[i]: var for i, var in scope.partners.items() if i in results}
        self._owners = {var: argument.owner for var, argument in scope.arguments.items()}
        self._arguments = {var: var for var in scope.arguments}  # Whose buffer each array has.
        self._fusible: set[Var] = set()

    def _base(self, var: Var) -> Var:
        return self._viewed.get(var, var)

    def owner(self, atom: Atom, position: int) -> Owner:
        if not isinstance(atom, Var) or self._last_reads[self._base(atom)] > position:
            return Owner.NEEDED
        return self._owners.get(self._base(atom), Owner.COMPUTED)

    def is_stored(self, var: Var) -> bool:
        return self._base(var) in self._stored

    def is_fusible(self, var: Var) -> bool:
        """Whether it is a result of a program or a body that XLA need never store."""
        return self._base(var) in self._fusible

    def argument_of(self, atom: Atom) -> Var | None:
        return self._arguments.get(self._base(atom)) if isinstance(atom, Var) else None

    def partners(self, inputs: Sequence[Atom], outputs: Sequence[Atom]) -> dict[int, int]:
        """For each output that has to end up in the buffer of one of the inputs, which that is."""
        indices = {self.argument_of(atom): index for index, atom in enumerate(inputs)}
        wanted = enumerate(self._partners.get(x) if isinstance(x, Var) else None for x in outputs)
        return {index: indices[var] for index, var in wanted if var and var in indices}

    def note(
        self, inputs: Sequence[Atom], outputs: Sequence[Var], aliases: Mapping[int, int]
    ) -> None:
        """Takes a program or a body, and which of its inputs each output replaces."""
        self._fusible.update(var for var in outputs if not self.is_stored(var))
        for output, index in aliases.items():
            if argument := self.argument_of(old := inputs[index]):
                self._arguments[outputs[output]] = argument
            if isinstance(old, Var) and self._owners.get(self._base(old)) in _IN_PLACE:
                self._owners[outputs[output]] = Owner.CARRIED


_IN_PLACE = Owner.DONATED, Owner.CARRIED
