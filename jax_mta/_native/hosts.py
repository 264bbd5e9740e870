"""Keeps the hosts of one job from lowering different programs, for which XLA would wait forever."""

import os

import jax

from jax_mta._base import reporting

_CHOICES = "all", "built-in", "none"
_KERNELS = os.environ.get("JAX_MTA_KERNELS") or "all"
if _KERNELS not in _CHOICES:
    raise ValueError(f"JAX_MTA_KERNELS must be all, built-in or none, not {_KERNELS!r}")


def switched_off(*, is_generated: bool) -> str | None:
    """The reason, if the user has asked for the reference."""
    is_off = _KERNELS == "none" or (_KERNELS == "built-in" and is_generated)
    return f"JAX_MTA_KERNELS is {_KERNELS}" if is_off else None


def are_several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def fall_back(what_runs: str, problem: str, *, is_generated: bool) -> None:
    """Warns that the reference runs, or raises if there are other hosts, which may run kernels."""
    if are_several():
        raise RuntimeError(
            f"jax_mta: process {jax.process_index()} cannot run its kernel, because {problem}. "
            "All processes have to compile the same program. Mend this host, or take the reference "
            f"on all of them with JAX_MTA_KERNELS={'built-in' if is_generated else 'none'}."
        )
    reporting.warn_once(f"{what_runs}, because {problem}.")
