"""Takes the optimizer's equations out of a step, as programs, with the other equations around them.

As a rule there is one program. There are more where other work comes between two parts of the
optimizer: a collective on the norm, or a second model that reads the first one's new parameters.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval as pe

from jax_mta._fuse import jaxprs
from jax_mta._fuse.steps.equations import is_array
from jax_mta._fuse.steps.finding import Finder, variables


class Phase(NamedTuple):
    before: list[JaxprEqn]  # They stay with XLA.
    program: Jaxpr | None  # Its inputs and outputs are variables of the step.


def split(jaxpr: Jaxpr, found: Finder) -> list[Phase]:
    return _Splitter(jaxpr, found).phases()


class _Splitter:
    def __init__(self, jaxpr: Jaxpr, found: Finder) -> None:
        self._jaxpr, self._found = jaxpr, found
        self._producers = {var: eqn for eqn in found.taken for var in eqn.outvars}
        self._phase: dict[JaxprEqn, int] = {}  # The first in which XLA can run an equation.
        self._program: dict[JaxprEqn, int] = {}  # The first whose program can.
        self._number_phases()
        self._outside, self._exported = self._needs_of_the_rest()

    def _is_costly(self, var: Var) -> bool:
        """Others get such a value from the program. A scaled or cast array they compute again."""
        if var not in self._producers:
            return False
        if var in self._found.reduced:
            return not is_array(var) or len(self._producers[var].outvars) > 1
        lineage = self._found.lineages.of(var)
        return bool(lineage.sources) and not lineage.single

    def _number_phases(self) -> None:
        ready: dict[Var, int] = collections.defaultdict(int)
        last_effect = 0
        for eqn in self._jaxpr.eqns:
            inputs = list(variables(eqn.invars))
            phase = max(map(ready.__getitem__, inputs), default=0)
            if eqn.effects:  # They keep their order.
                phase = last_effect = max(phase, last_effect)
            self._phase[eqn] = phase
            if eqn in self._found.taken:
                inner = (self._program.get(self._producers.get(var), ready[var]) for var in inputs)  # type: ignore[arg-type]
                self._program[eqn] = max(inner, default=0)
            for var in eqn.outvars:
                ready[var] = self._program[eqn] + 1 if self._is_costly(var) else phase

    def _needs_of_the_rest(self) -> tuple[list[JaxprEqn], set[Var]]:
        """The equations that stay with XLA, some of them copies, and what programs give them."""
        results = set(variables(self._jaxpr.outvars))
        read: set[Var] = set()
        outside, exported = [], set[Var]()
        for eqn in reversed(self._jaxpr.eqns):
            wanted = [var for var in eqn.outvars if var in read]
            if eqn not in self._found.taken or not all(map(self._is_costly, wanted)):
                outside.append(eqn)
                read.update(variables(eqn.invars))
            else:
                exported.update(var for var in eqn.outvars if var in read or var in results)
        return outside[::-1], exported

    def phases(self) -> list[Phase]:
        count = 1 + max((*self._phase.values(), *self._program.values()), default=0)
        before = collections.defaultdict(list)
        for eqn in self._outside:
            before[self._phase[eqn]].append(eqn)
        # From the last on, as a program may need a reduction of an earlier one.
        return [Phase(before[n], self._program_of(n)) for n in reversed(range(count))][::-1]

    def _program_of(self, phase: int) -> Jaxpr | None:
        # The step's own order, so that results are in the order in which they are returned.
        order = dict.fromkeys([*variables(self._jaxpr.outvars), *self._made()])
        own = self._exported.intersection(order)
        outputs = [x for x in order if x in own and self._program[self._producers[x]] == phase]
        inputs, eqns, pending = set(), set(), list(outputs)
        while pending:
            var = pending.pop()
            eqn = self._producers.get(var)
            if eqn and self._program[eqn] < phase and var in self._found.reduced:
                self._exported.update([var] * self._is_costly(var))
            if not eqn or (self._program[eqn] < phase and var in self._exported):
                inputs.add(var)
            elif eqn not in eqns:
                eqns.add(eqn)
                pending += variables(eqn.invars)
        return self._assembled(inputs, outputs, eqns) if outputs else None

    def _made(self) -> Iterator[Var]:
        return (var for eqn in self._jaxpr.eqns for var in eqn.outvars)

    def _assembled(self, inputs: set[Var], outputs: list[Var], eqns: set[JaxprEqn]) -> Jaxpr:
        def unless_given(var: Var) -> Any:
            return Var(var.aval) if var in inputs else var

        given = [*self._jaxpr.constvars, *self._jaxpr.invars, *self._made()]
        invars = [var for var in given if var in inputs]
        kept = (eqn for eqn in self._jaxpr.eqns if eqn in eqns)
        body = [eqn.replace(outvars=list(map(unless_given, eqn.outvars))) for eqn in kept]
        program = jaxprs.rebuilt(self._jaxpr, invars, outputs, body)
        return pe.dce_jaxpr(program, [True] * len(outputs))[0]
