"""The coefficients of the Newton-Schulz steps, by name or as the user gives them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_mta._base.arguments import check_hyperparameter

Coefficients = str | Sequence[ArrayLike] | Sequence[Sequence[ArrayLike]]

STANDARD = (3.4445, -4.7750, 2.0315)
# Ahn et al., "Dion: Distributed Orthonormalized Updates", arXiv 2504.05295.
_DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Amsel et al., "The Polar Express", arXiv 2505.16932, for singular values from 0.001 to 1.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
_CONVERGED = (1.875, -1.25, 0.375)  # Its steps after those.
_SAFETY = 1.01  # The paper divides the matrix by this in those steps, as a margin for rounding.


def _polar_express(steps: int) -> Sequence[Sequence[float]]:
    safe = [(a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS]
    return (*safe, *[_CONVERGED] * steps)


def resolved(caller: str, coefficients: Coefficients, steps: ArrayLike) -> Coefficients:
    """Returns numbers, and leaves the check of their shape to Optax's `init`."""
    if not isinstance(coefficients, str):
        if text := [x for x in jax.tree.leaves(coefficients) if isinstance(x, str)]:
            raise TypeError(f"jax_mta.{caller}: ns_coeffs cannot hold the text {text[0]!r}")
        for number in jax.tree.leaves(coefficients):
            check_hyperparameter(caller, "ns_coeffs", number)
        shape = jax.eval_shape(jnp.asarray, coefficients).shape
        # As in Optax, a short table needs no ns_steps in the place of the default.
        is_open = isinstance(steps, jax.core.Tracer) or len(shape) != 2
        if not is_open and steps not in (shape[0], max(shape[0], 5)):
            raise ValueError(
                f"jax_mta.{caller}: ns_coeffs has {shape[0]} rows, and ns_steps is {steps}"
            )
        return coefficients
    if coefficients == "standard":
        return STANDARD
    if coefficients not in ("dion", "polar_express"):
        raise ValueError(
            f'jax_mta.{caller}: ns_coeffs must be numbers, "standard", "dion" or "polar_express", '
            f"not {coefficients!r}"
        )
    if isinstance(steps, jax.core.Tracer):
        raise TypeError(
            f'jax_mta.{caller}: "{coefficients}" needs an ns_steps that is not traced. '
            'Give optax.inject_hyperparams static_args="ns_steps".'
        )
    count = int(np.asarray(steps))
    rows = _DION if coefficients == "dion" else _polar_express(count)
    if count > len(rows):
        raise ValueError(
            f'jax_mta.{caller}: "{coefficients}" has coefficients for {len(rows)} steps, and '
            f'ns_steps is {count}. "polar_express" has them for any number.'
        )
    return rows[:count] or STANDARD  # No rows would be no array of rows.
