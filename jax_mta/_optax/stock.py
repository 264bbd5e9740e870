"""The wrappers of Optax whose `init` is ours.

They are bound at import, so that a program may set `optax.MultiSteps = jax_mta.MultiSteps`.
"""

from optax import MultiSteps, apply_if_finite, clip_by_global_norm

__all__ = ["MultiSteps", "apply_if_finite", "clip_by_global_norm"]
