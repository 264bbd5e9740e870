"""Signatures, state, dtypes and values against Optax."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    FACTORIES,
    OPTIMIZERS,
    SCHEDULE,
    assert_close,
    assert_first_step_routes,
    assert_same_bits,
    assert_same_types,
    by_kernel,
    compilations,
    distance,
    every_op,
    every_optimizer,
    first_step,
    launches_since,
    make_step,
    needs_new_optax,
    random_tree,
    reference_reasons,
    warm_state,
    with_wide_moments,
)

import jax_mta

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16
# Positional parameters that the oldest supported Optax lacks.
NEWER_IN_OPTAX = {
    "adabelief": {"weight_decay", "weight_decay_mask"},
    "amsgrad": {"bias_correction_mu", "bias_correction_nu"},
    "MultiSteps": {"accumulator_dtype"},
}


@pytest.mark.parametrize("name", sorted(n for n in jax_mta.__all__ if hasattr(optax, n)))
def test_signature(name):
    """Every call that Optax accepts means the same to us. We may take more."""
    ours, theirs = (inspect.signature(getattr(lib, name)).parameters for lib in (jax_mta, optax))
    for key, parameter in theirs.items():
        assert (ours[key].kind, ours[key].default) == (parameter.kind, parameter.default), key
    positional = [key for key, p in theirs.items() if p.kind != p.KEYWORD_ONLY]
    assert list(ours)[: len(positional)] == positional
    for key in ours.keys() - theirs.keys():
        is_newer = key in NEWER_IN_OPTAX.get(name, ())
        assert ours[key].kind == inspect.Parameter.KEYWORD_ONLY or is_newer
        # inject_hyperparams would put a default that is a number into the state.
        assert ours[key].default is None or ours[key].default is False or is_newer, key


def test_every_optimizer_has_a_row():
    assert "adam" in FACTORIES and set(FACTORIES) <= set(OPTIMIZERS)


def train(tx, steps, dtype=F32):
    """The updates and the state after each of the given numbers of steps."""
    params, update = random_tree(0, dtype=dtype), jax.jit(tx.update)
    state, history = tx.init(params), []
    for step in range(1, max(steps) + 1):
        updates, state = update(random_tree(step, dtype=dtype), state, params)
        if step in steps:
            history.append((updates, state))
    return history


@every_optimizer
def test_updates_and_state_after_1_and_100_steps(make):
    ours = by_kernel(lambda: train(make(jax_mta), (1, 100)))
    theirs = train(make(optax), (1, 100))
    assert_close(ours[0], theirs[0], 1e-6)
    assert_close(ours[1], theirs[1], 1e-5)


@pytest.mark.parametrize("name", FACTORIES)
def test_default_hyperparameters(name):
    """RAdam's sixth step is its first rectified one, whose factor is the most delicate."""
    ours = by_kernel(lambda: train(getattr(jax_mta, name)(0.01), (6, 20)))
    assert_close(ours, train(getattr(optax, name)(0.01), (6, 20)), 1e-5)


@every_optimizer
def test_f64(make):
    with jax.enable_x64():
        ours = by_kernel(lambda: train(make(jax_mta), (20,), jnp.float64))
        assert_close(ours, train(make(optax), (20,), jnp.float64), 1e-12)


@every_op
def test_f32_and_f64_leaves_in_one_tree(make):
    with jax.enable_x64():
        dtypes = {"kernel": F32, "bias": jnp.float64, "gain": F32}
        trees = random_tree(0, dtype=dtypes), random_tree(1, dtype=dtypes)
        ours = by_kernel(lambda: first_step(make(jax_mta), *trees))
        assert_close(ours, first_step(make(optax), *trees))


@pytest.mark.sampled
@every_optimizer
@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jitted", "eager"])
def test_training_loop(make, wrap):
    def run(library):
        tx, params = make(library), random_tree(0)
        step, state = wrap(make_step(tx, library.apply_updates)), tx.init(params)
        for seed in (1, 2, 3):
            params, state = step(params, state, random_tree(seed))
        return params, state

    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


@every_optimizer
def test_state_moves_both_ways(make):
    params, grads = random_tree(0), random_tree(1)
    ours, theirs = (jax.jit(make_step(make(library))) for library in (jax_mta, optax))
    state = make(jax_mta).init(params)
    assert_same_bits(state, make(optax).init(params))
    mixed = theirs(*ours(*theirs(params, state, grads), grads), grads)
    assert_close(mixed, theirs(*theirs(*theirs(params, state, grads), grads), grads))


def test_first_adam_step_is_not_quite_one():
    tx = jax_mta.adam(1.0)
    updates, _ = by_kernel(lambda: tx.update(jnp.ones(1), tx.init(jnp.ones(1))))
    assert abs(updates[0] + 0.9999933) < 2e-7


DTYPE_ROWS = {
    **OPTIMIZERS,
    "mu bf16": lambda lib: lib.adamw(0.1, eps=1e-4, mu_dtype=BF16),
    "mu f32": lambda lib: lib.adam(0.1, eps=1e-4, mu_dtype="float32"),
    "no decay": lambda lib: lib.adamw(0.1, eps=1e-4, weight_decay=0.0),
    "array rate": lambda lib: lib.adamw(jnp.float32(0.1), eps=1e-4),
    "numpy rate": lambda lib: lib.sgd(np.float32(0.1)),
    "array b1": lambda lib: lib.adam(0.1, jnp.float32(0.9), eps=1e-4),
    "array b2": lambda lib: lib.nadam(0.1, 0.9, jnp.float32(0.9), eps=1e-4),
    "array momentum": lambda lib: lib.sgd(0.1, jnp.float32(0.9)),
    "accumulator": lambda lib: lib.sgd(SCHEDULE, 0.9, True, BF16),
    "no rate": lambda lib: lib.adam(None, eps=1e-4),
}


@pytest.mark.parametrize("make", DTYPE_ROWS.values(), ids=DTYPE_ROWS)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.filterwarnings("ignore:Casting from complex")  # To a real mu_dtype, as in Optax.
def test_dtypes(make, x64):
    with jax.enable_x64(x64):
        kinds = [F32, BF16, F16, jnp.complex64, *([jnp.float64] if x64 else [])]
        pairs = list(itertools.product(kinds, kinds))
        params, grads = ([jax.ShapeDtypeStruct((2, 3), p[i]) for p in pairs] for i in (0, 1))
        # Optax warns when it drops the imaginary part of a moment.
        keep = [i for i, pair in enumerate(pairs) if pair.count(jnp.complex64) != 1]
        params, grads = [params[i] for i in keep], [grads[i] for i in keep]

        def types(tx):
            return jax.eval_shape(lambda p, g: tx.update(g, tx.init(p), p), params, grads)

        ours = types(make(jax_mta))
        assert_same_types(ours, with_wide_moments(types(make(optax)), ours))


@pytest.mark.parametrize("name", [name for name in DTYPE_ROWS if name != "rmsprop full"])
def test_weak_types(name):
    """Centered RMSprop keeps its moments in f32."""
    make = DTYPE_ROWS[name]
    weak, strong, narrow = jnp.asarray(1.0), F32(1), BF16(1)
    params, grads = [weak, weak, strong, narrow, weak], [weak, strong, weak, weak, narrow]

    def types(tx):
        shapes = jax.eval_shape(lambda p, g: tx.update(g, tx.init(p), p), params, grads)
        return [(leaf.dtype, leaf.weak_type) for leaf in jax.tree.leaves(shapes)]

    assert types(make(jax_mta)) == types(make(optax))


@pytest.mark.parametrize("name", [*FACTORIES, "momentum", "rmsprop full"])
@needs_new_optax
def test_a_gradient_of_none_is_taken_where_optax_takes_it(name):
    make = OPTIMIZERS[name]
    params, grads = [jnp.ones(3), jnp.ones(2)], [jnp.ones(3), None]

    def types(tx):
        return jax.eval_shape(lambda: tx.update(grads, tx.init(params), params))

    try:
        expected = types(make(optax))
    except (TypeError, ValueError, AttributeError):
        if len(jax.tree.leaves(make(optax).init(params[1]))) > 1:
            with pytest.raises(ValueError, match=r"leaf \[1].*gradient is None"):
                types(make(jax_mta))
    else:
        assert_same_types(types(make(jax_mta)), expected)


@pytest.mark.parametrize("name", FACTORIES)
def test_complex_gradients_of_real_parameters_give_optaxs_dtypes(name):
    params, grads = jnp.ones(3), jnp.ones(3, jnp.complex64)

    def types(tx):
        return jax.eval_shape(lambda: tx.update(grads, tx.init(params), params))

    assert_same_types(*(types(getattr(library, name)(0.1)) for library in (jax_mta, optax)))


@every_optimizer
def test_python_scalars_and_numpy_arrays_as_leaves(make):
    params = {"weak": jnp.asarray(2.0), "host": np.arange(1.0, 13).reshape(3, 4)}
    grads = {"weak": jnp.asarray(0.5), "host": np.ones((3, 4), np.float32)}
    ours = by_kernel(lambda: first_step(make(jax_mta), params, grads))
    assert_close(ours, first_step(make(optax), params, grads))
    tx = make(jax_mta)
    assert_close(make_step(tx, jax_mta.apply_updates)(params, warm_state(tx, params), grads), ours)


@pytest.mark.sampled
@every_optimizer
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_half_types_are_no_further_from_f64_than_optax(make, dtype):
    params, grads = random_tree(0, dtype=dtype), random_tree(1, dtype=dtype)

    def updates(library, params, grads):
        tx = make(library)
        return jax.jit(tx.update)(grads, tx.init(params), params)[0]

    with jax.enable_x64():
        exact = updates(optax, *optax.tree.cast((params, grads), jnp.float64))
    ours = distance(by_kernel(lambda: updates(jax_mta, params, grads)), exact)
    # Where the result is f32, the two can tie but for its last bit.
    assert ours <= distance(updates(optax, params, grads), exact) + 1e-9
    assert ours < jnp.finfo(dtype).eps / 2


def test_update_uses_mu_before_it_is_cast():
    params, grads = random_tree(0), random_tree(1)
    narrow, wide = (
        by_kernel(lambda tx=tx: tx.update(grads, tx.init(params)))
        for tx in (jax_mta.adam(0.1, mu_dtype=BF16), jax_mta.adam(0.1))
    )
    assert_same_bits(narrow[0], wide[0])
    assert_same_bits(narrow[1][0].mu, optax.tree.cast(wide[1][0].mu, BF16))


def trees_with_a_complex_bias():
    params, grads = random_tree(0), random_tree(1)
    params["bias"] += 1j * random_tree(2)["bias"]
    grads["bias"] += 1j * random_tree(3)["bias"]
    return params, grads


@every_optimizer
def test_a_complex_leaf_among_real_ones(make):
    trees, before = trees_with_a_complex_bias(), jax_mta.launch_counts()
    with reference_reasons() as reasons:
        assert_close(first_step(make(jax_mta), *trees), first_step(make(optax), *trees))
    assert reasons and all("complex64" in reason for reason in reasons)
    assert launches_since(before).launches_4k > 0


def test_only_the_complex_leaf_takes_the_reference():
    routes = {"['bias']": "complex64", "['gain']": None, "['kernel']": None}
    assert_first_step_routes(routes, jax_mta.adam(0.1), *trees_with_a_complex_bias())


def test_every_hyperparameter_may_be_a_tracer():
    def run(library):
        def step(rate, b1, b2, eps, eps_root, decay, max_norm):
            adamw = library.nadamw(rate, b1, b2, eps, eps_root, weight_decay=decay)
            sgd = library.sgd(rate, b1)
            clip = library.clip_by_global_norm(max_norm)
            return [first_step(optax.chain(clip, tx), *trees) for tx in (adamw, sgd)]

        return jax.jit(step)(0.1, 0.8, 0.9, 1e-3, 1e-4, 0.3, 2.0)

    trees = random_tree(0), random_tree(1)
    assert_close(by_kernel(lambda: run(jax_mta)), run(optax))


def test_array_valued_learning_rate_broadcasts():
    trees = [random_tree(seed, [(4, 3)]) for seed in (0, 1)]
    ours, theirs = (first_step(lib.adamw(jnp.arange(3.0)), *trees) for lib in (jax_mta, optax))
    assert_close(ours, theirs)
    assert_first_step_routes({"[0]": "not a real scalar"}, jax_mta.adamw(jnp.arange(3.0)), *trees)


def test_counts_saturate():
    params, tx = random_tree(0), OPTIMIZERS["nadamw"](jax_mta)
    limit = np.iinfo(np.int32).max
    state = optax.tree.set(tx.init(params), count=jnp.int32(limit))
    _, state = by_kernel(lambda: tx.update(params, state, params))
    assert [count for _, count in optax.tree.get_all_with_path(state, "count")] == [limit, limit]


@every_optimizer
def test_unknown_keywords_are_ignored(make):
    tx, params = make(jax_mta), random_tree(0)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    state = tx.init(params)
    assert_same_bits(tx.update(params, state, params, value=1.0), tx.update(params, state, params))


def test_eager_steps_compile_once():
    # inject_hyperparams makes the optimizer anew at every step, and this schedule cannot be traced.
    tx = optax.inject_hyperparams(jax_mta.adamw)(lambda step: 0.1 if step < 2 else 0.01)
    params = random_tree(0, [(3, 11, 2)])
    state = tx.init(params)
    for step in range(4):
        with compilations() as compiled:
            _, state = by_kernel(lambda state=state: tx.update(params, state, params))
        assert bool(compiled) == (step == 0)


@pytest.mark.parametrize("scale", [0.0, 1e-3, 1.0, np.inf, np.nan])
def test_clip(scale):
    grads = random_tree(0)
    grads["bias"] *= scale
    grads["kernel"] *= min(scale, 1.0) if scale == scale else 1.0
    ours, theirs = (lib.clip_by_global_norm(2.0) for lib in (jax_mta, optax))
    actual = by_kernel(lambda: ours.update(grads, ours.init(grads)))
    expected = theirs.update(grads, theirs.init(grads))
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, rtol=1e-6), actual, expected)


@pytest.mark.parametrize("dtypes", [[F32, F32], [BF16, BF16], [BF16, F16], [F16, jnp.int32]])
def test_global_norm(dtypes):
    tree = random_tree(0, [(300, 70), (5,)], dtypes)
    norm = jax_mta.global_norm(tree)
    assert norm.dtype == optax.tree.norm(tree).dtype
    exact = np.sqrt(sum(np.sum(np.asarray(leaf, np.float64) ** 2) for leaf in tree))
    assert float(norm) == pytest.approx(exact, rel=float(jnp.finfo(norm.dtype).eps))


def test_global_norm_of_many_bf16_leaves():
    assert by_kernel(lambda: jax_mta.global_norm([jnp.ones(1, BF16)] * 400)) == 20
