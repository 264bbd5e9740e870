"""Tells whether Optax code that has called an optimizer goes on to change its updates."""

import traceback
from types import FrameType

import optax

# These wrappers take the updates as a direction, and compute a step of their own.
_WRAPPERS = "schedule_free", "mechanize"


def exist() -> bool:
    """An optimizer is not told its place, so this looks for its callers on the stack.

    If Optax renames them or their variables, it finds nothing, which only costs a warning.
    """
    return any(_changes_updates(frame) for frame, _ in traceback.walk_stack(None))


def _changes_updates(frame: FrameType) -> bool:
    if not frame.f_globals.get("__name__", "").startswith("optax."):
        return False
    factory = frame.f_code.co_qualname.partition(".<locals>")[0]
    if factory not in ("chain", "named_chain"):
        return factory in _WRAPPERS
    states, done = frame.f_locals.get("state", ()), frame.f_locals.get("new_state", ())
    later = [*(states.values() if isinstance(states, dict) else states)][len(done) + 1 :]
    # A masked link is usually for other leaves.
    return not all(isinstance(each, optax.MaskedState) for each in later)
