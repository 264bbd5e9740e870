"""Moves the optimizer's equations out of a step, into jaxprs that will become programs.

Usually there is one. There are more where other work comes between two parts of the optimizer: a
collective on the norm, or a second model that reads the first one's new parameters.
"""

import collections
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval as pe

from jax_mta._fuse import jaxprs
from jax_mta._fuse.jaxprs import variables
from jax_mta._fuse.steps.equations import is_array
from jax_mta._fuse.steps.slicing import OptimizerSlice


class Phase(NamedTuple):
    before: list[JaxprEqn]  # These stay with XLA.
    program: Jaxpr | None  # Its inputs and outputs are variables of the step.


class Outliner:
    def __init__(self, jaxpr: Jaxpr, optimizer: OptimizerSlice) -> None:
        self._jaxpr, self._optimizer = jaxpr, optimizer
        self._defined = [var for eqn in jaxpr.eqns for var in eqn.outvars]
        self._producers = {var: eqn for eqn in optimizer.eqns for var in eqn.outvars}
        self._xla_phase: dict[JaxprEqn, int] = {}  # The first in which XLA can run an equation.
        self._program_phase: dict[Var, int] = {}  # The first whose program can compute a variable.
        self._number_phases()
        self._outside, self._exported = self._split_off_the_rest()

    def _is_costly(self, var: Var) -> bool:
        """Whether XLA should get it from a program. It just recomputes a scaled or cast array."""
        if var not in self._producers:
            return False
        if var in self._optimizer.reduced:
            return not is_array(var) or len(self._producers[var].outvars) > 1
        lineage = self._optimizer.lineages.of(var)
        return bool(lineage.origins) and not lineage.base

    def _number_phases(self) -> None:
        ready: dict[Var, int] = collections.defaultdict(int)  # The phase in which XLA can read it.
        last_effect = 0
        for eqn in self._jaxpr.eqns:
            inputs = list(variables(eqn.invars))
            phase = max(map(ready.__getitem__, inputs), default=0)
            if eqn.effects:  # They keep their order.
                phase = last_effect = max(phase, last_effect)
            self._xla_phase[eqn] = phase
            if eqn in self._optimizer.eqns:
                own = max((self._program_phase.get(var, ready[var]) for var in inputs), default=0)
                self._program_phase.update(dict.fromkeys(eqn.outvars, own))
            for var in eqn.outvars:
                ready[var] = self._program_phase[var] + 1 if self._is_costly(var) else phase

    def _split_off_the_rest(self) -> tuple[list[JaxprEqn], set[Var]]:
        """Returns the equations that XLA runs or repeats, and the results of the programs."""
        results = set(variables(self._jaxpr.outvars))
        outside, read, exported = [], set[Var](), set[Var]()
        for eqn in reversed(self._jaxpr.eqns):
            wanted = [var for var in eqn.outvars if var in read]
            if eqn not in self._optimizer.eqns or not all(map(self._is_costly, wanted)):
                outside.append(eqn)
                read.update(variables(eqn.invars))
            else:
                exported.update(var for var in eqn.outvars if var in read or var in results)
        return outside[::-1], exported

    def phases(self) -> list[Phase]:
        count = 1 + max((*self._xla_phase.values(), *self._program_phase.values()), default=0)
        before = collections.defaultdict(list)
        for eqn in self._outside:
            before[self._xla_phase[eqn]].append(eqn)
        # The last comes first, as it may need an earlier program to export one more reduction.
        return [Phase(before[n], self._program(n)) for n in reversed(range(count))][::-1]

    def _program(self, phase: int) -> Jaxpr | None:
        # The step's results come first, in the order in which it returns them.
        order = dict.fromkeys([*variables(self._jaxpr.outvars), *self._defined])
        outputs = [x for x in order if x in self._exported and self._program_phase[x] == phase]
        inputs, eqns, pending = set(), set(), list(outputs)
        while pending:
            eqn = self._producers.get(var := pending.pop())
            is_earlier = eqn is not None and self._program_phase[var] < phase
            if is_earlier and var in self._optimizer.reduced and self._is_costly(var):
                self._exported.add(var)
            if not eqn or (is_earlier and var in self._exported):
                inputs.add(var)
            elif eqn not in eqns:
                eqns.add(eqn)
                pending += variables(eqn.invars)
        return self._build(inputs, outputs, eqns) if outputs else None

    def _build(self, inputs: set[Var], outputs: list[Var], eqns: set[JaxprEqn]) -> Jaxpr:
        step = self._jaxpr
        invars = [var for var in (*step.constvars, *step.invars, *self._defined) if var in inputs]
        # An equation that is repeated here must not define one of the inputs a second time.
        body = [
            eqn.replace(outvars=[Var(var.aval) if var in inputs else var for var in eqn.outvars])
            for eqn in filter(eqns.__contains__, step.eqns)
        ]
        return pe.dce_jaxpr(jaxprs.build(step, invars, outputs, body), [True] * len(outputs))[0]
