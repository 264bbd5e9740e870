"""Follows facts about arrays through a jaxpr, and into its calls, loops and branches."""

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jax_mta._ir import jaxprs

T = TypeVar("T")


class Walk(abc.ABC, Generic[T]):
    """`T` is what is known of one array. A loop's body is followed once."""

    @abc.abstractmethod
    def unknown(self, constant: object = None) -> T: ...

    @abc.abstractmethod
    def equation(self, eqn: JaxprEqn, args: list[T]) -> Sequence[T]:
        """Nothing is known of the results that it leaves out."""

    @abc.abstractmethod
    def one_of(self, cases: Sequence[T]) -> T: ...

    def follow(self, jaxpr: Jaxpr, args: Sequence[T], consts: Sequence[object] = ()) -> list[T]:
        values = dict(zip(jaxpr.invars[::-1], args[::-1], strict=False))
        values |= zip(jaxpr.constvars, map(self.unknown, consts), strict=False)

        def value(atom: jaxprs.Atom) -> T:
            if isinstance(atom, Literal):
                return self.unknown(atom.val)
            return values[atom] if atom in values else values.setdefault(atom, self.unknown())

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, list(map(value, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=False))
        return list(map(value, jaxpr.outvars))

    def inside(self, eqn: JaxprEqn, args: Sequence[T]) -> list[T] | None:
        """None unless the equation has a body."""
        bodies, name = list(jaxprs_in_params(eqn.params)), eqn.primitive.name
        if name == "while":
            bodies = [jaxprs.unclosed(eqn.params["body_jaxpr"])]
        outcomes = [self.follow(body, args) for body in (bodies if name == "cond" else bodies[-1:])]
        return [self.one_of(cases) for cases in zip(*outcomes, strict=True)] if bodies else None
