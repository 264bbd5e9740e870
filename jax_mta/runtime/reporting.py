"""Tells the user which route ran, and why."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

logger = logging.getLogger("jax_mta")

_warned: set[str] = set()
_warned_lock = threading.Lock()


class PerformanceWarning(UserWarning):
    """The result is right, but slower than it could be. The message says what to change."""


def recording() -> bool:
    return False


def warn_once(message: str) -> None:
    with _warned_lock:
        if message in _warned:
            return
        _warned.add(message)
    warnings.warn(f"jax_mta: {message}", PerformanceWarning, stacklevel=2)


def log_kernel(op: str, platform: str, leaves: int, calls: int) -> None:
    logger.info("%s: %s kernel, leaves: %d, calls: %d", op, platform, leaves, calls)


@contextlib.contextmanager
def by_reference(op: str, leaves: Sequence[Any], reason: str) -> Iterator[None]:
    """Surrounds the tracing of a call's reference."""
    logger.info("%s: reference, leaves: %d, because %s", op, len(leaves), reason)
    yield
