"""Moves the optimizer's equations out of a step, into jaxprs that will become programs.

Usually there is one. There are more where other work comes between two parts of the optimizer: a
collective on the norm, or a second model that reads the first one's new parameters.
"""

import collections

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jax_mta._fuse.marks import Mark, label_p
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import size_of
from jax_mta._fuse.steps.slicing import OptimizerSlice
from jax_mta._ir import jaxprs
from jax_mta._ir.jaxprs import variables
from jax_mta._launch.primitive import is_our_call

# Updates that follow each other with no model between them would make one program without end. So
# a chain of work on arrays is cut at this length, in which a built-in call is a whole update.
_MAX_CHAIN, _BUILT_IN_LENGTH = 256, 40
# Whoever needs cheap work repeats it. Without a bound, each update would count up from the first.
_MAX_REPEATED = 32


class Outliner:
    def __init__(self, jaxpr: Jaxpr, optimizer: OptimizerSlice) -> None:
        self._jaxpr, self._optimizer = jaxpr, optimizer
        self._producers = {var: eqn for eqn in optimizer.eqns for var in eqn.outvars}
        self._xla_phase: dict[JaxprEqn, int] = {}  # The first in which XLA can run an equation.
        self._program_phase: dict[Var, int] = {}  # The first whose program can compute a variable.
        self._costly: set[Var] = set()
        self._number_phases()
        self._exported = collections.defaultdict[int, set[Var]](set)  # The programs' results.
        self._outside = self._split_off_the_rest()

    def _is_costly(self, var: Var, eqn: JaxprEqn) -> bool:
        """Whether XLA should get it from a program. It just recomputes a scaled or cast array."""
        if is_our_call(eqn) or eqn.primitive is label_p or len(eqn.outvars) > 1:
            return True
        if var in self._optimizer.reduced:
            return size_of(var) <= sum(map(size_of, eqn.invars))
        # An average of sums, as in Adafactor, would need those of all earlier updates again.
        sums = self._optimizer.reduced.intersection(variables(eqn.invars))
        if size_of(var) > 1 and size_of(var) in map(size_of, sums & self._costly):
            return True
        origins, base, _ = self._optimizer.lineages.of(var)
        is_cheap = (
            base and base not in self._producers and Mark.MAP not in self._optimizer.mark(eqn)
        )
        return bool(origins) and not is_cheap

    def _number_phases(self) -> None:
        ready: dict[Var, int] = collections.defaultdict(int)  # The phase in which XLA can read it.
        chains: dict[Var, tuple[int, int]] = {}  # A program's phase, and the chain's length in it.
        repeated: dict[Var, int] = collections.defaultdict(int)  # The longest chain of cheap work.
        last_effect = 0
        for eqn in self._jaxpr.eqns:
            inputs = list(variables(eqn.invars))
            phase = max(map(ready.__getitem__, inputs), default=0)
            if eqn.effects:  # They keep their order.
                phase = last_effect = max(phase, last_effect)
            self._xla_phase[eqn] = phase
            ready.update(dict.fromkeys(eqn.outvars, phase))
            if eqn not in self._optimizer.eqns:
                continue
            own, length = max((chains.get(x) or (ready[x], 0) for x in inputs), default=(0, 0))
            if self._optimizer.lineages.arrays(eqn.outvars):
                step = _BUILT_IN_LENGTH if equations.is_built_in(eqn) else 1
                own, length = (
                    (own + 1, step) if length + step > _MAX_CHAIN else (own, length + step)
                )
            depth = 1 + max(map(repeated.__getitem__, inputs), default=0)
            for var in eqn.outvars:
                self._program_phase[var], chains[var] = own, (own, length)
                if depth > _MAX_REPEATED or self._is_costly(var, eqn):
                    self._costly.add(var)
                    ready[var] = own + 1
                else:
                    repeated[var] = depth

    def _split_off_the_rest(self) -> list[JaxprEqn]:
        """Returns the equations that XLA runs or repeats, and notes what they need of programs."""
        results = set(variables(self._jaxpr.outvars))
        outside, read = [], set[Var]()
        for eqn in reversed(self._jaxpr.eqns):
            wanted = [var for var in eqn.outvars if var in read]
            if eqn not in self._optimizer.eqns or not self._costly.issuperset(wanted):
                outside.append(eqn)
                read.update(variables(eqn.invars))
                continue
            for var in (var for var in eqn.outvars if var in read or var in results):
                self._exported[self._program_phase[var]].add(var)
        return outside[::-1]

    def sequence(self) -> list[JaxprEqn | Jaxpr]:
        """XLA's equations and the programs, whose inputs and outputs are variables of the step."""
        step, by_phase = self._jaxpr, collections.defaultdict[int, list](list)
        defined = *step.constvars, *step.invars, *(x for eqn in step.eqns for x in eqn.outvars)
        self._positions = {each: number for number, each in enumerate((*defined, *step.eqns))}
        for eqn in self._outside:
            by_phase[self._xla_phase[eqn]].append(eqn)
        # The last comes first, as it may need more results of an earlier program.
        for phase in range(max(self._program_phase.values(), default=0), -1, -1):
            if self._exported[phase]:
                by_phase[phase].append(self._program(phase))
        return [each for phase in sorted(by_phase) for each in by_phase[phase]]

    def _program(self, phase: int) -> Jaxpr:
        inputs, eqns, pending = set[Var](), set[JaxprEqn](), list(self._exported[phase])
        while pending:
            eqn = self._producers.get(var := pending.pop())
            if eqn and self._program_phase[var] < phase and var in self._costly:
                self._exported[self._program_phase[var]].add(var)
                inputs.add(var)
            elif not eqn:
                inputs.add(var)
            elif eqn not in eqns:
                eqns.add(eqn)
                pending += variables(eqn.invars)
        place, outputs = self._positions.__getitem__, self._exported[phase]
        invars, outvars = sorted(inputs, key=place), sorted(outputs, key=place)
        return jaxprs.build(self._jaxpr, invars, outvars, sorted(eqns, key=place))
