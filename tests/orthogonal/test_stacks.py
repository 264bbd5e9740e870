"""What a step of Muon compiles to on one device, alone and among the other transformations."""

import collections
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from muon_steps import SHAPES, STACKED_NUMBERS, STACKED_SHAPES, Numbers, clip_muon, history, muon
from support import (
    array_work,
    assert_close,
    assert_same_bits,
    by_kernel,
    make_step,
    needs_new_optax,
    our_calls,
    random_tree,
    reference_reasons,
    run_python,
)

import jax_mta
from jax_mta._stacks import plan as stacks


def explained(tx, shapes=SHAPES, decorate=lambda step: step):
    params = random_tree(0, shapes)
    step = jax.jit(decorate(make_step(tx)), donate_argnums=(0, 1))
    return jax_mta.explain(step, params, tx.init(params), params)


def compiled(tx, shapes, step=None):
    params = random_tree(0, shapes)
    jitted = jax.jit(step or make_step(tx), donate_argnums=(0, 1))
    return jitted.lower(params, tx.init(params), params).compile()


@pytest.mark.parametrize("decorate", [lambda step: step, jax_mta.fuse], ids=["swap", "decorator"])
def test_explain_shows_the_stacks_and_the_passes(decorate):
    found = explained(clip_muon(jax_mta), decorate=decorate)
    assert [(x.leaves, x.matrices, x.shape, x.form, x.dtype) for x in found.stacks] == [
        (("['a']", "['b']"), 2, (12, 40), "Gram", "float32"),
        (("['c']",), 1, (40, 12), "Gram", "float32"),
        (("['d']", "['e']"), 2, (16, 16), "standard", "float32"),
    ]
    assert all(route.kernel for route in found.routes) and not found.advice
    moved = {route.op: route.bytes_moved for route in found.routes}
    elements = 3 * 12 * 40 + 2 * 16 * 16
    assert [moved[op] for op in ("muon_norms", "pack", "sgd")] == [12 * elements] * 3


WRAPPERS = {
    "clip": lambda lib: clip_muon(lib, weight_decay=0.1),
    "guard": lambda lib: lib.apply_if_finite(clip_muon(lib), 5),
    "accumulation": lambda lib: lib.MultiSteps(clip_muon(lib), 2),
    "fused": lambda lib: jax_mta.fuse(clip_muon(lib)) if lib is jax_mta else clip_muon(lib),
    "scaled after": lambda lib: optax.chain(muon(lib, 0.5), optax.scale(0.5)),
}


@pytest.mark.parametrize("make", WRAPPERS.values(), ids=WRAPPERS)
def test_among_other_transformations(make):
    ours = by_kernel(lambda: history(make(jax_mta), steps=5))
    assert_close(ours, history(make(optax), steps=5), 1e-4)


def logging(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return params, state, optax.tree.norm(updates), optax.tree.norm(params)

    return step


STEPS = {
    "clip": (WRAPPERS["clip"], make_step),
    "guard": (WRAPPERS["guard"], make_step),
    "accumulation": (WRAPPERS["accumulation"], make_step),
    "narrow momentum": (lambda lib: clip_muon(lib, mu_dtype=jnp.bfloat16), make_step),
    "loss scaling": (lambda lib: lib.with_loss_scaling(clip_muon(lib)), make_step),
    "logged norms": (WRAPPERS["clip"], lambda tx: jax_mta.fuse(logging(tx))),
}


@pytest.mark.parametrize(("make", "step_of"), STEPS.values(), ids=STEPS)
def test_xla_has_no_work_for_each_leaf(make, step_of):
    def work(layers):
        shapes = {f"{i}{j}": x for i in range(layers) for j, x in enumerate([(64, 160), (64, 64)])}
        program = compiled(tx, shapes, step_of(tx))
        return collections.Counter(array_work(program, 2000)), sorted(our_calls(program.as_text()))

    tx = make(jax_mta)
    on_gpu = jax.default_backend() == "gpu"
    (few, calls), (many, calls_for_many) = work(2), work(14 if on_gpu else 5)
    assert calls == calls_for_many and calls.count("pack") == 2
    # A GPU's autotuner takes a few kernels more or less for the products. Work for each leaf would
    # add at least one for each of the 12 further layers.
    assert (many - few).total() <= 6 if on_gpu else many == few


@pytest.mark.parametrize(("shapes", "numbers"), [(SHAPES, None), (STACKED_SHAPES, STACKED_NUMBERS)])
def test_logged_norms_under_the_decorator(shapes, numbers):
    params, grads = random_tree(0, shapes), random_tree(1, shapes)
    ours, theirs = (clip_muon(x, muon_weight_dimension_numbers=numbers) for x in (jax_mta, optax))
    step = jax.jit(jax_mta.fuse(logging(ours)))
    result = jax.block_until_ready(step(params, ours.init(params), grads))
    assert_close(result, jax.jit(logging(theirs))(params, theirs.init(params), grads), 1e-4)
    assert "generated" in our_calls(step.lower(params, ours.init(params), grads).as_text())


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{}, {"adaptive": True}, {"preconditioning": "spectral"}])
@pytest.mark.parametrize(
    "guard", [lambda tx: jax_mta.apply_if_finite(tx, 5), jax_mta.with_loss_scaling]
)
def test_a_skipped_step_changes_nothing(guard, options):
    tx = guard(jax_mta.muon(0.5, weight_decay=0.1, **options))
    params, state = history(tx, steps=1)
    grads = random_tree(5, SHAPES) | {"a": jnp.full(SHAPES["a"], jnp.nan)}
    new_params, new = by_kernel(lambda: jax.jit(make_step(tx))(params, state, grads))
    assert_same_bits((new_params, new.inner_state), (params, state.inner_state))


def test_a_stack_is_bounded_even_within_a_leaf(monkeypatch):
    monkeypatch.setattr(stacks, "MAX_STACK_ELEMENTS", 3 * 8 * 20)
    shapes = {"layers": (5, 8, 20), "one": (1, 8, 20), "two": (2, 8, 20), "large": (1, 30, 30)}
    ours, theirs = (
        muon(x, 0.5, muon_weight_dimension_numbers=Numbers(1, 2)) for x in (jax_mta, optax)
    )
    assert [stack.matrices for stack in explained(ours, shapes).stacks] == [1, 3, 3, 2]
    assert_close(by_kernel(lambda: history(ours, shapes)), history(theirs, shapes), 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "make", [clip_muon, WRAPPERS["accumulation"]], ids=["clip", "accumulation"]
)
def test_vmap_over_members_and_their_hyperparameters(make):
    def member(library, params, grads):
        tx = make(library)
        state = tx.init(params)
        for _ in range(2):
            params, state = make_step(tx)(params, state, grads)
        return params, state

    def sweep(library, rate, beta):
        tx, params = (
            muon(library, rate, (3.4, -4.7, 2 + rate / 9), beta=beta),
            random_tree(0, SHAPES),
        )
        return make_step(tx)(params, tx.init(params), random_tree(1, SHAPES))

    shapes = {name: (3, *shape) for name, shape in SHAPES.items()}
    trees, settings = (
        (random_tree(0, shapes), random_tree(1, shapes)),
        np.float32([[0.1, 0.5], [0.5, 0.9]]),
    )
    for function, arguments in (member, trees), (sweep, settings):
        ours, theirs = (jax.jit(jax.vmap(partial(function, x))) for x in (jax_mta, optax))
        assert_close(by_kernel(partial(ours, *arguments), "with slice"), theirs(*arguments), 1e-4)


def test_derivatives_are_optaxs():
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES)

    def loss(library, rate, grads):
        tx = muon(library, rate)
        new, _ = make_step(tx)(params, tx.init(params), grads)
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in new.values() if leaf.ndim == 2)

    with reference_reasons() as reasons:
        ours = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)(jax_mta, 0.5, grads)
    assert "the call is differentiated" in reasons
    assert_close(ours, jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)(optax, 0.5, grads), 1e-3)


def test_export():
    tx, params = clip_muon(jax_mta), random_tree(0, SHAPES)
    step, arguments = jax.jit(make_step(tx)), (params, tx.init(params), params)
    exported = jax.export.export(step, disabled_checks=jax_mta.export_checks())(*arguments)
    assert "pack" in our_calls(exported.mlir_module())
    assert_close(exported.call(*arguments), step(*arguments), 1e-5)


@pytest.mark.parametrize(("kernels", "has_calls"), [("built-in", True), ("none", False)])
@needs_new_optax
def test_with_no_compiler_and_with_no_kernels(kernels, has_calls):
    program = """if True:
        import jax, jax_mta, optax, support, muon_steps
        jax.config.update("jax_default_matmul_precision", "highest")
        makes = (lambda: x.MultiSteps(muon_steps.clip_muon(x), 2) for x in (jax_mta, optax))
        support.assert_close(*(muon_steps.history(make()) for make in makes), 1e-4)
        print(sum(jax_mta.launch_counts()) > 0)
    """
    environment = {"JAX_MTA_KERNELS": kernels, "CXX": "/no/compiler", "PYTHONPATH": "tests"}
    done = run_python("-W", "error::UserWarning", "-c", program, **environment)
    assert done.stdout.split() == [str(has_calls)], done.stderr
