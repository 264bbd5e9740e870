"""A pytest plugin that puts our functions in the place of Optax's, for Optax's own tests."""

import re
import sys

import optax
import pytest

import jax_mta

STOCK = vars(optax.contrib) | vars(optax)
OURS = {name: getattr(jax_mta, name) for name in jax_mta.__all__ if name in STOCK}
THEIRS = {name: STOCK[name] for name in OURS}

for module in [module for name, module in sys.modules.items() if name.split(".")[0] == "optax"]:
    for name, function in OURS.items():
        if vars(module).get(name) is THEIRS[name]:
            setattr(module, name, function)


def is_about_another_optimizer(item):
    parameters = getattr(item.cls, "_test_params_reprs", {}).get(item.name, "")
    named = re.search(r"opt_name'?[=:] ?'(\w+)'", parameters)
    return named and named[1] not in OURS


def pytest_collection_modifyitems(items):
    # These cases would test only Optax, for minutes.
    items[:] = [item for item in items if not is_about_another_optimizer(item)]
    # These inject Adam's decays in bf16, which we refuse, as 0.999 then becomes 1.
    for item in items:
        if re.match("test_hyperparam_(default_dtype|dtypes_bf16hyp)", item.name):
            item.add_marker(pytest.mark.xfail(raises=ValueError))
        # These expect an error for f16, where our Adam keeps f32 moments and takes the right step.
        if re.fullmatch("test_eps(_root)?_underflow_raises_adam", item.name):
            item.add_marker(pytest.mark.xfail(raises=AssertionError))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"jax_mta: {jax_mta.launch_counts()}")
