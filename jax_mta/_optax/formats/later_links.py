"""Tells whether an optimizer is being called by an Optax chain that has further links after it."""

import traceback

import optax


def exist() -> bool:
    """An optimizer is not told its place, so this reads the chain's variables on the stack.

    If Optax renames them, it finds nothing, which only costs a warning.
    """
    for frame, _ in traceback.walk_stack(None):
        is_optaxs = frame.f_globals.get("__name__", "").startswith("optax.")
        if not is_optaxs or "chain.<locals>" not in frame.f_code.co_qualname:
            continue
        states, done = frame.f_locals.get("state", ()), frame.f_locals.get("new_state", ())
        later = [*(states.values() if isinstance(states, dict) else states)][len(done) + 1 :]
        # A masked link is usually for other leaves.
        if not all(isinstance(each, optax.MaskedState) for each in later):
            return True
    return False
