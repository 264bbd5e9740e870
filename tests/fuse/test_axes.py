"""Sums along axes, and operands that are broadcast along them, run in kernels."""

import functools
import itertools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import collectives, make_mesh
from support import (
    array_work,
    assert_close,
    assert_same_bits,
    by_kernel,
    make_step,
    our_calls,
    random_tree,
    run_python,
    train_steps,
)

import jax_mta
from jax_mta import fuse
from jax_mta._fuse.plan import policy
from jax_mta._native import building
from jax_mta._native.compilers import CompilerError

SHAPES = [(130, 300), (257, 129), (3, 3, 128, 136), (2, 140, 130), (70,), (5, 7)]


@pytest.fixture(autouse=True)
def short_rows_take_kernels_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(policy, "_CPU_LEAST_COLUMNS", 0)


def on_each(function):
    return optax.stateless_with_tree_map(lambda g, p: function(g, p) if g.ndim > 1 else g)


def unit(axis):
    """Scales the new parameters to length one."""

    def step(tx, params, state, grads):
        params, state = make_step(tx)(params, state, grads)
        scaled = [
            x / jnp.linalg.norm(x, axis=axis, keepdims=True) if x.ndim > 1 else x for x in params
        ]
        return scaled, state

    return step


def row_statistics():
    """As in Adam-mini and NorMuon: a moving average of each row's mean square."""

    def update(grads, state, params):
        state = [
            0.9 * v + 0.1 * jnp.mean(g**2, -1, keepdims=True)
            for v, g in zip(state, grads, strict=True)
        ]
        return [-0.1 * g / (jnp.sqrt(v) + 1e-3) for v, g in zip(state, grads, strict=True)], state

    return optax.GradientTransformation(
        lambda params: [jnp.zeros((*x.shape[:-1], 1)) for x in params], update
    )


STOCK = {
    "adafactor": optax.adafactor(0.1),
    "adafactor with momentum": optax.adafactor(0.1, momentum=0.9, weight_decay_rate=0.1),
    "adaptive clip": optax.chain(optax.adaptive_grad_clip(0.1), optax.adamw(0.1)),
    "centralize": optax.chain(optax.centralize(), optax.adam(0.1)),
    "sm3": optax.sm3(0.1),
    "row statistics": row_statistics(),
}


def compiled_step(tx, params, step=None):
    step = functools.partial(step, tx) if step else make_step(tx)
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), params).compile()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", STOCK)
def test_stock_optimizers_need_no_code_of_their_own(name):
    params = random_tree(0, SHAPES)
    ours = by_kernel(lambda: train_steps(fuse(STOCK[name]), params, donate=(0, 1)), "broadcast")
    assert_close(ours, train_steps(STOCK[name], params), 1e-4)
    assert not array_work(compiled_step(fuse(STOCK[name]), params), beyond=2000)


def test_adafactor_scales_an_outer_product_to_ones():
    tx = fuse(optax.scale_by_factored_rms(min_dim_size_to_factor=2))
    grads = [x := jnp.outer(jnp.array([1.0, 2, 4]), jnp.array([1.0, 3])), x.T]
    for update in by_kernel(lambda: jax.jit(tx.update)(grads, tx.init(grads), grads)[0]):
        np.testing.assert_allclose(update, 1, 1e-6)


def test_an_adaptive_clip_of_one_unit():
    tx, grads = fuse(optax.adaptive_grad_clip(0.1)), jnp.array([[3.0, 0.01], [4.0, 0.0]])
    updates, _ = by_kernel(lambda: jax.jit(tx.update)(grads, tx.init(grads), jnp.ones((2, 2))))
    np.testing.assert_allclose(updates, [[0.0849, 0.01], [0.1131, 0]], atol=1e-4)


@pytest.mark.parametrize(("axis", "size"), [(-1, 32), (-2, 40)])
def test_unit_norms_after_a_swapped_adamw_take_the_least_bytes(axis, size):
    params = random_tree(0, [(40, 3000), (2, 300, 70), (9, 8192)])
    ours, stock = (
        optax.chain(optax.clip_by_global_norm(1.0), x.adamw(0.1)) for x in (jax_mta, optax)
    )
    step, arguments = (
        jax.jit(functools.partial(unit(axis), ours), donate_argnums=(0, 1)),
        (params, ours.init(params), params),
    )
    moved = sum(route.bytes_moved for route in jax_mta.explain(step, *arguments).routes)
    assert moved / sum(x.size for x in params) == pytest.approx(size, 0.01)
    assert not array_work(step.lower(*arguments).compile(), beyond=9000)
    expected = unit(axis)(stock, *arguments)
    assert_close(by_kernel(lambda: step(*jax.tree.map(jnp.copy, arguments))), expected, 1e-5)


@pytest.mark.parametrize(
    ("clip", "least"), [(optax.identity(), 12), (optax.clip_by_global_norm(1.0), 16)]
)
def test_a_moving_average_of_each_row_shares_the_pass_that_uses_it(clip, least):
    params, tx = random_tree(0, [(40, 3000), (9, 8192)]), optax.chain(clip, row_statistics())
    step, arguments = jax.jit(make_step(fuse(tx)), donate_argnums=(0, 1)), (params, tx.init(params))
    moved = sum(route.bytes_moved for route in jax_mta.explain(step, *arguments, params).routes)
    assert moved / sum(x.size for x in params) == pytest.approx(least, 0.01)
    assert_close(by_kernel(lambda: train_steps(fuse(tx), params)), train_steps(tx, params), 1e-5)


@pytest.mark.parametrize("root", [lambda v: jnp.sqrt(v)[:, None], lambda v: jnp.sqrt(v[:, None])])
def test_so_does_an_average_that_is_stored_as_a_vector(root):
    def leaf_step(param, average, grad):
        average = 0.9 * average + 0.1 * jnp.mean(grad**2, -1)
        return param - grad / root(average), average

    params, grads = (random_tree(seed, [(40, 3000), (9, 8192)]) for seed in range(2))
    arguments = params, [jnp.arange(40.0), jnp.arange(9.0)], grads
    step = functools.partial(jax.tree.map, leaf_step)
    fused = jax.jit(fuse(step))
    moved = sum(route.bytes_moved for route in jax_mta.explain(fused, *arguments).routes)
    assert moved / sum(x.size for x in params) == pytest.approx(12, 0.01)
    assert_close(by_kernel(lambda: fused(*arguments)), step(*arguments), 1e-5)


def test_the_count_of_kernels_does_not_grow_with_the_leaves():
    def work(count):
        params = [jax.ShapeDtypeStruct((128 + i, 200 - i), "f4") for i in range(count)]
        tx = fuse(optax.adafactor(0.1))
        step = jax.jit(make_step(tx), donate_argnums=(0, 1))
        compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
        return len(our_calls(compiled.as_text())), len(array_work(compiled, beyond=-1))

    few, many = work(10), work(30)
    assert few[0] == many[0] and many[1] <= few[1] + 4


REDUCTIONS = {
    "sum": lambda x, axes: jnp.sum(x, axes, keepdims=True) / np.prod([x.shape[a] for a in axes]),
    "max": lambda x, axes: jnp.expand_dims(jnp.max(x, axes), axes),
    "min": lambda x, axes: jnp.min(x, axes, keepdims=True),
    "std": lambda x, axes: jnp.std(x, axes, keepdims=True),
    "any": lambda x, axes: jnp.any(x > 2, axes, keepdims=True).astype(x.dtype),
    "all": lambda x, axes: jnp.all(x > -2, axes, keepdims=True).astype(x.dtype),
}
sides = st.sampled_from([1, 2, 3, 4, 7, 8, 20, 33, 64, 100, 260, 1025])
shapes = st.lists(sides, min_size=2, max_size=4).filter(lambda x: np.prod(x) < 300_000).map(tuple)
uses = st.tuples(st.sampled_from(sorted(REDUCTIONS)), st.sets(st.integers(0, 3), min_size=1))


@pytest.mark.long
@given(st.lists(shapes, min_size=1, max_size=4), uses, uses, st.sampled_from(["f4", "bfloat16"]))
def test_random_shapes_and_axes(shapes, first, second, dtype):
    def function(x, y):
        x, y = x.astype("f4"), y.astype("f4")
        for name, axes in first, second:
            statistic = REDUCTIONS[name](x, tuple({axis % x.ndim for axis in axes}))
            x = x * (1 + statistic) + y
        return x, statistic

    trees = [random_tree(seed, [*shapes, (40, 50)], dtype) for seed in range(2)]
    ours = by_kernel(lambda: jax_mta.tree_map(function, *trees), but="")
    for own, x, y in zip(ours, *trees, strict=True):
        for a, e in zip(own, jax.jit(function)(x, y), strict=True):
            np.testing.assert_allclose(a, e, 1e-4, 1e-4)


@pytest.mark.parametrize(
    "shape", [(3, 250_000), (250_001, 17), (5, 8193), (70, 2049), (600, 1, 31)]
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_any_width_and_a_nan_stays_in_its_row_and_column(shape, dtype):
    def both(x):
        return x - x.max(0), x.sum(-1)

    def rows(x):
        return x / abs(x).sum(-1, keepdims=True)

    with jax.enable_x64(dtype == "f8"):
        x = random_tree(0, shape, dtype).at[1, ..., 2].set(np.nan)
        for function in both, rows:
            ours = by_kernel(lambda: jax_mta.tree_map(function, [x, x[:2]]))[0]  # noqa: B023
            for a, e in zip(*map(jax.tree.leaves, (ours, function(np.float64(x)))), strict=True):
                np.testing.assert_allclose(a, e, 1e-4, 1e-6 * float(np.nanmax(abs(e))))


def test_a_norm_for_each_attention_head():
    def clipped(x):
        return x / jnp.maximum(1, jnp.sqrt(jnp.einsum("dhk,dhk->h", x, x)))[None, :, None]

    tree = random_tree(0, [(96, 6, 32), (50, 4, 16)])
    assert_close(
        by_kernel(lambda: jax_mta.tree_map(clipped, tree)), jax.tree.map(clipped, tree), 1e-5
    )


WRAPPED = {
    "guard": lambda tx: optax.apply_if_finite(tx, 3),
    "accumulation": lambda tx: optax.MultiSteps(tx, 2),
}


@pytest.mark.sampled
@pytest.mark.parametrize("wrap", WRAPPED.values(), ids=WRAPPED)
@pytest.mark.parametrize("name", ["adafactor", "centralize"])
def test_within_a_wrapper(name, wrap):
    tx, params = wrap(STOCK[name]), random_tree(0, SHAPES[:2])
    ours = by_kernel(lambda: train_steps(fuse(tx), params, donate=(0, 1)))
    assert_close(ours, train_steps(tx, params), 1e-4)
    bad = [params[0].at[0, 0].set(np.inf), params[1]]
    if wrap is WRAPPED["guard"]:
        new, state = jax.jit(make_step(fuse(tx)))(*ours, bad)
        assert_same_bits((new, state.inner_state), (ours[0], ours[1].inner_state))


@pytest.mark.parametrize("name", ["adafactor", "adaptive clip", "row statistics"])
def test_under_vmap(name):
    def run(tx):
        params = random_tree(0, [(3, 130, 141), (3, 129, 128), (3, 9)])
        return jax.jit(jax.vmap(make_step(tx)))(params, jax.vmap(tx.init)(params), params)

    assert_close(by_kernel(lambda: run(fuse(STOCK[name]))), run(STOCK[name]), 1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"master_weights": "24bit", "moments": "int8"},
        {"stochastic_rounding": True},
        {"packed": True},
    ],
    ids=["int8", "noise", "packed"],
)
@pytest.mark.parametrize("name", ["adafactor with momentum", "adaptive clip", "centralize"])
def test_with_the_precision_options_as_in_their_reference(name, options, monkeypatch):
    def run():
        inner = optax.chain(STOCK[name], optax.trace(0.5))
        params = random_tree(
            0, [(130, 160), (140, 32)], "f4" if "packed" in options else "bfloat16"
        )
        return jax_mta.decompress_state(*train_steps(fuse(inner, **options), params, 2))

    ours = by_kernel(run)
    monkeypatch.setattr("jax_mta._native.hosts._KERNELS", "none")
    assert_close(ours, run(), 0.01)


@pytest.mark.parametrize("name", ["adafactor", "row statistics"])
def test_a_compiler_that_fails_leaves_the_reference(name, monkeypatch):
    def fail(*_, **__):
        raise CompilerError("it has failed")

    monkeypatch.setattr(building, "build", fail)
    params = random_tree(0, SHAPES[:3])
    with pytest.warns(jax_mta.PerformanceWarning, match="it has failed"):
        ours = train_steps(fuse(STOCK[name]), params, 1)
    assert_close(ours, train_steps(STOCK[name], params, 1), 1e-4)


def test_the_table_size_changes_no_bit(kernel_args):
    def run():
        tree = random_tree(0, [(3 + i % 5, 260 + i) for i in range(64)])
        return jax_mta.tree_map(lambda x: (x - x.sum(0), x.sum(1)), tree)

    large = by_kernel(run)
    kernel_args("4k")
    assert_same_bits(run(), large)


THREADS = """
import os, sys, zlib
os.sched_setaffinity(0, list(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, jax_mta
x = jax.random.normal(jax.random.key(0), (900, 5000))
print([zlib.crc32(y.tobytes()) for y in jax_mta.tree_map(lambda x: (x.sum(0), x.sum(1)), x)])
"""


def test_the_number_of_threads_changes_no_bit():
    one, two = (run_python("-c", THREADS, count, JAX_PLATFORMS="cpu") for count in (1, 2))
    assert one.stdout == two.stdout != "", one.stderr


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "axis_type"),
    [
        *itertools.product(
            ["adafactor", "row statistics", "sm3"], [AxisType.Auto, AxisType.Explicit]
        ),
        ("adaptive clip", AxisType.Auto),  # Optax's does not take an Explicit mesh.
    ],
)
def test_on_a_mesh_with_no_more_collectives_than_optax(name, axis_type):
    mesh, shapes = make_mesh(axis_type), [(128, 160), (256, 130), (4, 132, 128), (136, 128)]
    specs = [P("data", "model"), P("data"), P("data", None, "model"), P()]

    def run(tx):
        params = jax.device_put(random_tree(0, shapes), [jax.NamedSharding(mesh, x) for x in specs])
        with jax.set_mesh(mesh):
            step = jax.jit(make_step(tx))
            params, state = step(params, tx.init(params), params)
            return step(params, state, params), step.lower(params, state, params).compile()

    (ours, compiled), (stock, plain) = (
        by_kernel(lambda: run(fuse(STOCK[name])), "broadcast"),
        run(STOCK[name]),
    )
    assert_close(ours, stock, 1e-4)
    assert collectives(compiled) <= collectives(plain)
    assert [x.sharding for x in ours[0]] == [x.sharding for x in stock[0]]


def test_inside_a_shard_map():
    mesh, tx = make_mesh(AxisType.Auto), STOCK["adaptive clip"]

    def run(tx):
        def step(params, grads):
            return make_step(tx)(params, tx.init(params), grads)[0]

        mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
        return jax.jit(mapped)(*jax.device_get(random_tree(0, [(20, 40), (80, 40)])))

    assert_close(by_kernel(lambda: run(fuse(tx))), run(tx), 1e-5)


def test_every_form_of_tile():
    """It is small, as the emulator and the sanitizers run it too."""

    def summed(x):
        return x - x.max(-2, keepdims=True), x.sum(-1), x.sum()

    def scaled(x):
        return 2 * x, x / abs(x).sum(-1, keepdims=True)

    shapes = [(70, 3), (300, 20), (2, 37, 258), (2, 2100), (70, 300)]
    tree = random_tree(0, shapes)
    for function in summed, scaled:
        ours = by_kernel(functools.partial(jax_mta.tree_map, function, tree))
        assert_close(ours, jax.tree.map(function, tree), 1e-5)

    tx = fuse(STOCK["adaptive clip"], master_weights="24bit", moments="int8")
    params = random_tree(0, [(130, 32), (16, 288)], "bfloat16")
    wide = optax.tree.cast(params, "f4")
    ours = by_kernel(lambda: jax.jit(make_step(tx))(params, tx.init(params), params))
    stock = make_step(STOCK["adaptive clip"])(wide, STOCK["adaptive clip"].init(wide), wide)
    assert_close(jax_mta.decompress_state(*ours), stock, 0.05)


@pytest.mark.long
@pytest.mark.build
def test_tiles_under_the_sanitizers():
    library = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True).strip()
    environment = {"CXX": "c++ -fsanitize=address,undefined -fno-sanitize-recover=all"}
    environment |= {"LD_PRELOAD": f"{library} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0"}
    test = f"{__file__}::test_every_form_of_tile"
    done = run_python("-m", "pytest", "-qs", test, JAX_PLATFORMS="cpu", **environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
