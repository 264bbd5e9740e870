"""Tells the user which route ran, and why."""

import collections
import logging
import threading
import warnings
from collections.abc import Iterable

logger = logging.getLogger("jax_mta")

_warned: set[str] = set()
_warned_lock = threading.Lock()


class PerformanceWarning(UserWarning):
    """The result is right, but slower than it could be. The message says what to change."""


def warn_once(message: str) -> None:
    with _warned_lock:
        if message in _warned:
            return
        _warned.add(message)
    warnings.warn(f"jax_mta: {message}", PerformanceWarning, stacklevel=2)


def log_kernel(op: str, platform: str, leaves: int, calls: int) -> None:
    logger.info("%s: %s kernel, leaves: %d, calls: %d", op, platform, leaves, calls)


def log_reference(op: str, reasons: Iterable[str | None]) -> None:
    """Takes one reason per leaf. None stands for a leaf that takes the kernel."""
    for reason, leaves in collections.Counter(filter(None, reasons)).items():
        logger.info("%s: reference, leaves: %d, because %s", op, leaves, reason)
