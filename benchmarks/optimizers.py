"""The optimizers that are measured, and the passes over a tree that each needs at the least."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    passes: int
    # From a library, a schedule and a decay mask.
    make: Callable[[Any, Any, Any], Any]


RULES = {
    "adamw": Rule(7, lambda lib, rate, mask: lib.adamw(rate, mask=mask)),
    "adam": Rule(7, lambda lib, rate, mask: lib.adam(rate)),
    "amsgrad": Rule(9, lambda lib, rate, mask: lib.amsgrad(rate)),
    "adagrad": Rule(5, lambda lib, rate, mask: lib.adagrad(rate)),
    "rmsprop": Rule(5, lambda lib, rate, mask: lib.rmsprop(rate)),
    "lion": Rule(5, lambda lib, rate, mask: lib.lion(rate, mask=mask)),
    "sgd": Rule(3, lambda lib, rate, mask: lib.sgd(rate)),
    "momentum": Rule(5, lambda lib, rate, mask: lib.sgd(rate, 0.9)),
    "lamb": Rule(10, lambda lib, rate, mask: lib.lamb(rate, weight_decay=0.01, mask=mask)),
    "lars": Rule(7, lambda lib, rate, mask: lib.lars(rate, 1e-4, mask)),
}
