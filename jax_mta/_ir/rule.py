"""An optimizer's math for one element: the one source of its reference and of its kernels."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping

import jax
import numpy as np

FLAG_MASK = 0b1111  # The bits of a leaf's flags that are its rule's. The others are the engine's.

Update = Callable[..., tuple[jax.Array, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """`update(scalars, flags, grad, param, *moments)` returns the update, then the new moments.

    It is elementwise jax.numpy, in one float dtype. `flags` is a Python int, so `if` can test it.
    The moments are named as the fields of Optax's state. One that a leaf lacks comes as None.
    """

    name: str  # Of its op.
    scalars: type  # A NamedTuple of what is the same for all elements.
    update: Update
    flags: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Each bit by its name.
    has_norms: bool = False  # It also gets an op `<name>_norms`, which a trust ratio needs.

    @functools.cached_property
    def moments(self) -> tuple[str, ...]:
        parameters = inspect.signature(self.update).parameters.values()
        return tuple(each.name for each in parameters if each.kind != each.KEYWORD_ONLY)[4:]

    @property
    def scalar_names(self) -> tuple[str, ...]:
        return self.scalars._fields  # type: ignore[attr-defined]

    def reads_param(self, flags: int) -> bool:
        return _reads_param(self, flags & FLAG_MASK)


@functools.cache
def _reads_param(rule: Rule, flags: int) -> bool:
    def update(param: jax.Array, other: jax.Array) -> tuple[jax.Array, ...]:
        scalars = rule.scalars(*[other] * len(rule.scalar_names))
        return rule.update(scalars, flags, other, param, *[other] * len(rule.moments))

    jaxpr = jax.make_jaxpr(update)(np.float32(0), np.float32(0)).jaxpr
    used = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return any(atom is jaxpr.invars[0] for atom in used)


RULES: dict[str, Rule] = {}  # `make rules` writes a header for each.


def rule(
    name: str, scalars: type, *, flags: Mapping[str, int] | None = None, has_norms: bool = False
) -> Callable[[Update], Rule]:
    """Makes a `Rule` of the function below it, and enters it in `RULES`."""

    def register(update: Update) -> Rule:
        if name in RULES and RULES[name].update.__module__ != update.__module__:
            raise ValueError(f"jax_mta: {RULES[name].update.__module__} has a rule {name} already")
        RULES[name] = Rule(name, scalars, update, flags or {}, has_norms)
        return RULES[name]

    return register
