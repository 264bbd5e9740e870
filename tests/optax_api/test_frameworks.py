"""Inside Flax, Equinox, Optax's wrappers and Orbax, each against the same code with Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import (
    COMPILED_SHAPES,
    OPS,
    SCHEDULE,
    assert_close,
    assert_one_pass,
    assert_same_bits,
    by_kernel,
    clip_adamw,
    compile_step,
    every_op,
    make_step,
    matrices,
    random_tree,
)

import jax_mta

BATCH = random_tree(9, (5, 20))


def assert_at_the_least(explanation):
    assert [(route.op, route.kernel) for route in explanation.routes] == [
        ("sum_squares", True),
        ("adam", True),
    ]
    assert explanation.bytes_moved == explanation.least_bytes and not explanation.advice


def test_flax_train_state():
    @jax.jit(donate_argnums=0)
    def step(state, grads):
        return state.apply_gradients(grads=grads)

    def train(library):
        trees = [{"w": random_tree(seed, COMPILED_SHAPES)} for seed in range(3)]
        state = TrainState.create(apply_fn=None, params=trees[0], tx=clip_adamw(library))
        return step(step(state, trees[1]), trees[2])

    ours, theirs = by_kernel(lambda: train(jax_mta)), train(optax)
    assert_close((ours.params, ours.opt_state), (theirs.params, theirs.opt_state))
    assert_one_pass(step.lower(ours, ours.params).compile(), ["sum_squares", "adam"])


def test_nnx_optimizer():
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(BATCH) ** 2))(model))

    def train(library):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(20, 30, rngs=rngs), jnp.tanh, nnx.Linear(30, 10, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.LayerNorm(10, rngs=rngs))
        optimizer = nnx.Optimizer(model, clip_adamw(library, eps=1e-3), wrt=nnx.Param)
        for _ in range(3):
            step(model, optimizer)
        return jax.tree.leaves(nnx.state((model, optimizer))), (model, optimizer)

    ours, arguments = by_kernel(lambda: train(jax_mta))
    assert_close(ours, train(optax)[0], 1e-4)
    assert_at_the_least(jax_mta.explain(step, *arguments))


def test_nnx_on_an_auto_mesh_with_its_own_tree_of_shardings():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        split = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "x"))
        model = nnx.Linear(20, 30, kernel_init=split, rngs=nnx.Rngs(0))
        shardings = nnx.get_named_sharding(nnx.state(model, nnx.Param), mesh)
        tx = jax_mta.with_shardings(clip_adamw(jax_mta), shardings)
        step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
        optimizer, grads = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.state(model, nnx.Param)
        explanation = jax_mta.explain(step, model, optimizer, grads)
    assert [route.kernel for route in explanation.routes] == [True, True]


def test_equinox_with_a_filtered_model():
    def train(library):
        model = eqx.nn.MLP(20, 10, 30, 2, jnp.tanh, key=jax.random.key(0))
        trained = jax.tree.map(eqx.is_array, model)
        trained = eqx.tree_at(lambda tree: tree.layers[0].weight, trained, False)
        tx = clip_adamw(library, eps=1e-3)

        @eqx.filter_jit(donate="all")
        def step(model, state):
            params, frozen = eqx.partition(model, trained)
            grads = jax.grad(lambda p: jnp.mean(jax.vmap(eqx.combine(p, frozen))(BATCH) ** 2))(
                params
            )
            updates, state = tx.update(grads, state, params)
            return eqx.apply_updates(model, updates), state

        carry = model, tx.init(eqx.filter(model, trained))
        for _ in range(3):
            carry = step(*carry)
        return eqx.filter(carry, eqx.is_array), (step, *carry)

    ours, arguments = by_kernel(lambda: train(jax_mta))
    assert_close(ours, train(optax)[0], 1e-5)
    assert_at_the_least(jax_mta.explain(*arguments))


def ranks(tree):
    return jax.tree.map(lambda leaf: min(leaf.ndim, 2), tree)


# Each wrapper, and the calls that are all of its step if it hands our updates on untouched.
WRAPPERS = {
    "chain": (lambda lib: optax.chain(optax.identity(), lib.adam(0.1)), ["adam"]),
    "named_chain": (
        lambda lib: optax.named_chain(("a", lib.clip_by_global_norm(1.0)), ("b", lib.lion(0.1))),
        ["lion", "sum_squares"],
    ),
    "masked": (
        lambda lib: optax.chain(
            optax.masked(clip_adamw(lib), matrices),
            optax.masked(lib.sgd(0.1), lambda tree: jax.tree.map(lambda x: x.ndim < 2, tree)),
        ),
        ["adam", "sgd", "sum_squares"],
    ),
    "partition": (
        lambda lib: optax.chain(
            lib.clip_by_global_norm(1.0),
            optax.partition({0: lib.sgd(0.1), 1: lib.sgd(0.1, 0.9), 2: lib.adamw(0.1)}, ranks),
        ),
        ["adam", "sgd", "sum_squares"],
    ),
    "inject_hyperparams": (lambda lib: optax.inject_hyperparams(lib.adamw)(SCHEDULE), ["adam"]),
    "MultiSteps": (lambda lib: optax.MultiSteps(clip_adamw(lib), 2), None),
    "apply_if_finite": (lambda lib: optax.apply_if_finite(clip_adamw(lib), 1), None),
    "lookahead": (lambda lib: optax.lookahead(clip_adamw(lib), 2, 0.5), None),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_inside_a_wrapper(name):
    def train(library):
        tx, params = WRAPPERS[name][0](library), random_tree(0)
        if name == "lookahead":
            params = optax.LookaheadParams.init_synced(params)
        step, state = jax.jit(make_step(tx)), tx.init(params)
        for seed in range(1, 6):
            params, state = step(params, state, random_tree(seed))
        return params, state

    # MultiSteps is left to XLA, but for the norm.
    ours = train(jax_mta) if name == "MultiSteps" else by_kernel(lambda: train(jax_mta))
    assert_close(ours, train(optax), 3e-6)


@pytest.mark.parametrize("name", [name for name, (_, calls) in WRAPPERS.items() if calls])
def test_a_wrapper_that_hands_updates_on_is_one_pass(name):
    make, calls = WRAPPERS[name]
    assert_one_pass(compile_step(make(jax_mta)), calls, in_order=False)


@pytest.mark.sampled(4)
@every_op
def test_optaxs_tools_for_state(make):
    params, grads = random_tree(0), random_tree(1)

    def run(library):
        tx = optax.inject_hyperparams(lambda rate: optax.chain(make(library), library.sgd(rate)))(
            1.0
        )
        step = jax.jit(make_step(tx))
        _, state = step(params, tx.init(params), grads)
        state = optax.tree.map_params(tx, lambda moment: 2 * moment, state)
        state = optax.tree.set(state, rate=jnp.float32(0.5), count=jnp.int32(7))
        assert optax.tree.get(state, "rate") == 0.5
        return step(params, state, grads)

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax), 2e-6)


def save_and_restore(path, tree, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, like)


@pytest.mark.parametrize("libraries", [(optax, jax_mta), (jax_mta, optax)], ids=["in", "out"])
def test_an_orbax_checkpoint_resumes_with_the_other_library(libraries, tmp_path):
    def make(library):
        # All of the optimizers in one checkpoint, each with a leaf of its own.
        parts = {name: each(library) for name, each in OPS.items()}
        return library.apply_if_finite(optax.partition(parts, {name: name for name in OPS}), 1)

    params, *grads = (random_tree(seed, dict.fromkeys(OPS, (4, 5))) for seed in range(3))
    writer, reader = (jax.jit(make_step(make(library))) for library in libraries)

    def run():
        saved = writer(params, make(libraries[0]).init(params), grads[0])
        restored = save_and_restore(
            tmp_path / "1", saved, (params, make(libraries[1]).init(params))
        )
        assert_same_bits(restored, saved)
        return reader(*restored, grads[1]), writer(*saved, grads[1])

    assert_close(*by_kernel(run))


def test_loss_scaling_resumes_from_a_checkpoint(tmp_path):
    tx, params = jax_mta.with_loss_scaling(jax_mta.adam(0.1)), random_tree(0)
    _, state = tx.update(params | {"gain": jnp.float32(jnp.inf)}, tx.init(params), params)
    assert jax_mta.loss_scale(save_and_restore(tmp_path / "1", state, tx.init(params))) == 2**14
