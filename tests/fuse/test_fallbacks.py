"""A step keeps its values with no compiler, and if the hook on the finished trace fails."""

import functools

import jax
import optax
import pytest
from support import (
    array_work,
    assert_close,
    our_calls,
    run_python,
)
from test_finished_trace import BATCHES, chain, everything
from test_steps import averaged, divided, plain, under_cond, undone, whole
from whole_steps import batch, donating, initial, run

import jax_mta
from jax_mta._fuse.steps import hook, rewriting


@pytest.mark.parametrize("guard", [undone, averaged, divided])
def test_without_a_compiler_a_leaf_with_other_work_is_xlas(guard, built_in_only):
    def step(library):
        tx = optax.chain(library.clip_by_global_norm(1.0), library.adamw(0.01, eps=1e-4))
        return donating(whole(functools.partial(guard, apply=functools.partial(plain, tx=tx))))

    state = initial(chain(optax))
    assert_close(run(step(jax_mta), state, BATCHES), run(step(optax), state, BATCHES), 1e-5)
    ours, theirs = (step(library).lower(state, batch()).compile() for library in (jax_mta, optax))
    assert set(our_calls(ours.as_text())) <= {"sum_squares"}
    assert array_work(ours).count("copy") <= array_work(theirs).count("copy")


def test_without_a_compiler_a_cond_stays_with_the_built_in_kernels_in_it(built_in_only):
    tx = optax.chain(jax_mta.clip_by_global_norm(1.0), jax_mta.adamw(0.01, eps=1e-4))
    step = donating(functools.partial(under_cond, apply=functools.partial(plain, tx=tx)))
    compiled = step.lower(initial(tx), initial()["params"]).compile()
    assert our_calls(compiled.as_text()) == ["sum_squares", "adam"]
    assert "conditional" in array_work(compiled)


def test_without_a_compiler_the_other_leaves_and_the_logs_keep_built_in_kernels(built_in_only):
    def step(library):
        tx = optax.chain(library.clip_by_global_norm(1.0), library.adam(0.01, eps=1e-4))

        def apply(state, grads):
            updates, opt = tx.update(grads, state["opt"])
            params = optax.apply_updates(state["params"], updates)
            average = state["average"] | {"b1": state["average"]["b1"] + params["b1"]}
            return {"params": params, "opt": opt, "average": average}, optax.tree.norm(params)

        return donating(whole(apply))

    state = initial(chain(optax, "adam"))
    assert_close(run(step(jax_mta), state, BATCHES), run(step(optax), state, BATCHES), 1e-5)
    routes = jax_mta.explain(step(jax_mta), state, batch()).routes
    assert [route.leaves for route in routes if not route.kernel] == [("['b1']",)]
    assert {route.op for route in routes if route.kernel} == {"sum_squares", "adam"}


def test_the_swap_does_not_warn_of_a_missing_compiler_but_explain_tells(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    with jax.default_device(jax.devices("cpu")[0]):
        step, state = donating(everything(chain(jax_mta))), initial(chain(optax))
        expected = run(donating(everything(chain(optax))), state, BATCHES)
        assert_close(run(step, state, BATCHES), expected, 1e-5)
        assert "Install g++" in jax_mta.explain(step, state, batch()).advice[0]


WAYS = {
    "swap": lambda: everything(chain(jax_mta)),
    "fuse": lambda: everything(jax_mta.fuse(chain(optax))),
    "decorator": lambda: jax_mta.fuse(everything(chain(optax))),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", ["it raises", "it is never called"])
def test_a_hook_that_fails_costs_no_value(fault, way, monkeypatch):
    from jax._src.interpreters import mlir

    if fault == "it raises":
        monkeypatch.setattr(rewriting, "rewrite", None)
    else:
        monkeypatch.setattr(mlir, "lower_jaxpr_to_module", mlir.lower_jaxpr_to_module.__wrapped__)
        monkeypatch.setattr(hook, "_lowerings", 0)
        monkeypatch.setattr(hook, "_is_called", functools.cache(hook._is_called.__wrapped__))
    state, step = initial(chain(optax)), donating(WAYS[way]())
    with pytest.warns(jax_mta.PerformanceWarning, match="reference") as caught:
        actual = run(step, state, BATCHES)
    assert len(caught) <= 2 and not our_calls(step.lower(state, batch()).as_text())
    assert_close(actual, run(donating(everything(chain(optax))), state, BATCHES), 1e-5)


def test_a_jax_without_the_hooks_function_still_imports_and_trains():
    program = """
from jax._src.interpreters import mlir
original = mlir.lower_jaxpr_to_module
mlir.lower_jaxpr_to_module = lambda name, jaxpr, renamed=None: None
import jax, jax_mta
mlir.lower_jaxpr_to_module = original
tx, x = jax_mta.sgd(0.5), jax.numpy.ones(2)
print(jax.jit(lambda x: x + tx.update(x, tx.init(x))[0])(x))
"""
    done = run_python("-c", program)
    assert done.stdout == "[0.5 0.5]\n" and done.stderr.count("has not rewritten") == 1
