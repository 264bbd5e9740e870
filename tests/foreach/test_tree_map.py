"""`tree_map`, and through it every operation that kernels are generated for."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from support import (
    array_work,
    assert_close,
    assert_one_pass,
    assert_same_bits,
    assert_same_values,
    by_kernel,
    compilations,
    launches_since,
    our_calls,
    random_tree,
)

import jax_mta
from jax_mta._ir.operations import OPERATIONS


def ema(e, p):
    return e + 0.01 * (p - e)


def test_one_pass_in_the_buffers_of_the_first_tree():
    trees = [random_tree(seed, [(300, 40), (5000,)]) for seed in (0, 1)]
    step = jax.jit(lambda *trees: jax_mta.tree_map(ema, *trees), donate_argnums=0)
    assert_one_pass(step.lower(*trees).compile(), ["generated"])
    expected = jax.tree.map(ema, *trees)
    assert_close(by_kernel(lambda: jax_mta.tree_map(ema, *trees)), expected)
    assert_close(by_kernel(lambda: step(*trees)), expected)


def test_several_outputs_and_other_kinds_of_leaf():
    def f(x, keep, rate):
        return {
            "sum": jnp.where(keep, x, 0) + rate,
            "parts": (x > 0, x.astype(jnp.int8)),
            "tag": "t",
        }

    tree = {"a": 50 * random_tree(0, (3, 700)), "b": None, "c": np.arange(5, dtype=np.float32)}
    masks, rates = jax.tree.map(lambda x: x > 1, tree), {"a": 0.5, "b": None, "c": jnp.float32(3)}
    ours = by_kernel(lambda: jax_mta.tree_map(f, tree, masks, rates))
    expected = jax.tree.map(f, *jax.tree.map(jnp.asarray, (tree, masks)), rates)
    assert ours["a"].pop("tag") == ours["c"].pop("tag") == "t"
    del expected["a"]["tag"], expected["c"]["tag"]
    assert_same_bits(ours, expected)


def test_is_leaf():
    pairs = {"a": (jnp.ones(3), jnp.arange(3.0))}
    result = by_kernel(lambda: jax_mta.tree_map(sum, pairs, is_leaf=lambda x: type(x) is tuple))
    assert result["a"].tolist() == [1, 2, 3]


def test_a_new_lambda_is_not_compiled_again():
    tree, before = [jnp.ones(13)], jax_mta.launch_counts()
    for rate in (0.3, 0.4, 0.5):
        with compilations() as compiled:
            result = jax_mta.tree_map(lambda x: jax.nn.relu(x) * rate, tree)  # noqa: B023
        assert_close(result, [jnp.full(13, rate, jnp.float32)])
        assert bool(compiled) == (rate == 0.3)
    assert launches_since(before).launches_4k == 3


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    shardings = [NamedSharding(mesh, spec) for spec in (jax.P(None, "x"), jax.P())]
    trees = [jax.device_put(random_tree(seed, [(5, 400), (3,)]), shardings) for seed in (0, 1)]
    step = jax.jit(lambda *trees: jax_mta.tree_map(ema, *trees, shardings=shardings))
    compiled = step.lower(*trees).compile()
    assert array_work(compiled) == [] and our_calls(compiled.as_text()) == ["generated"]
    assert_close(by_kernel(lambda: compiled(*trees)), jax.tree.map(ema, *jax.device_get(trees)))


def test_an_array_that_is_split_further_takes_the_kernel_on_its_shards():
    def f(x):
        return jax.sharding.reshard(x, jax.P("x")) * 2

    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        step, x = jax.jit(lambda x: jax_mta.tree_map(f, x)), jnp.arange(8.0)
        ours = by_kernel(lambda: step(x))
        assert ours.sharding == f(x).sharding and ours.tolist() == f(x).tolist()
        assert jax_mta.explain(step, x).bytes_moved == 2 * 16


def test_eager_results_lie_where_they_would_have():
    first, second = jax.devices("cpu")[1:3]
    tree = [jax.device_put(jnp.ones(4), first)] * 2
    for f, leaves in [
        (jnp.zeros_like, tree),
        (lambda x: jax.device_put(x + 1, second), tree),
        (lambda x: x + 1, [tree[0], jax.device_put(tree[0], second)]),
    ]:
        ours, expected = jax_mta.tree_map(f, leaves), jax.tree.map(f, leaves)
        assert [x.sharding for x in ours] == [x.sharding for x in expected]


def test_sums_that_are_spread_and_joined():
    def f(x):
        return jnp.concatenate([jnp.full(2, x.sum()), jnp.full(0, (x * x).sum())])

    assert by_kernel(lambda: jax_mta.tree_map(f, jnp.full(3, 2.0))).tolist() == [6, 6]


def test_a_function_that_stays_with_xla_is_reported():
    explanation = jax_mta.explain(
        lambda t: jax_mta.tree_map(lambda x: x.cumsum() * 2, t), [jnp.ones(3)]
    )
    assert {(route.kernel, route.leaves) for route in explanation.routes} == {(False, ("[0]",))}


def test_errors_name_the_leaf():
    with pytest.raises(ValueError, match=r"jax_mta.tree_map: .* tree 2 .* leaf \['b']"):
        jax_mta.tree_map(ema, {"a": 1.0}, {"a": 1.0, "b": 1.0})
    with pytest.raises(TypeError, match=r"jax_mta.tree_map: leaf \['a']: .*shapes"):
        jax_mta.tree_map(ema, {"a": jnp.ones(2)}, {"a": jnp.ones(3)})


SPECIAL = [
    0.0,
    -0.0,
    0.3,
    -0.5,
    0.5,
    1,
    -1,
    1.5,
    2.5,
    -7.25,
    300,
    -3e9,
    5e9,
    np.inf,
    -np.inf,
    np.nan,
]
ARITY = dict.fromkeys(OPERATIONS, 1) | {
    name: 2 for name, op in OPERATIONS.items() if "{1}" in (op.floats or op.integers)
}
del ARITY["select"]


def all_pairs(values, dtype):
    with np.errstate(all="ignore"):
        return [each.ravel().astype(dtype) for each in np.meshgrid(values, values)]


def assert_each_as_jax(functions, operands, rtol):
    """One leaf for each function, so that all of them take a few combo kernels."""
    trees = [{name: jnp.array(operand) for name in functions} for operand in operands]

    def run(tree_map, *trees):
        return tree_map(lambda f, *xs: f(*xs), functions, *trees)

    ours = by_kernel(lambda: jax.jit(lambda *trees: run(jax_mta.tree_map, *trees))(*trees))
    expected = jax.jit(lambda *trees: run(jax.tree.map, *trees))(*trees)
    for name in functions:
        try:
            assert_same_values(ours[name], expected[name], rtol)
        except AssertionError as error:
            raise AssertionError(name) from error


def of_table(kind):
    def function(name):
        return lambda *xs: OPERATIONS[name].evaluate(*xs[: ARITY[name]])

    return {name: function(name) for name in ARITY if getattr(OPERATIONS[name], kind)}


def casts(*dtypes):
    return {f"to {np.dtype(d)}": lambda x, y, d=d: (x + y).astype(d) for d in dtypes}


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float32", 2e-5), ("float64", 1e-12), ("bfloat16", 1e-2)]
)
def test_every_operation_on_special_floats(dtype, rtol):
    functions = of_table("floats") | casts(bool, np.int8, np.int32, np.uint32, np.float16)
    functions |= {
        "cube": lambda x, y: x**3 + y**-2,
        "clamp": lambda x, y: lax.clamp(x, y, jnp.full_like(x, 2)),
    }
    if dtype != "float64":
        bits = f"uint{8 * jnp.dtype(dtype).itemsize}"
        functions["bits"] = lambda x, y: (x.view(bits) >> 1).view(dtype) * (x == x)
    if dtype == "bfloat16":  # The functions are those of f32, and only their rounding is new.
        functions = {
            n: f for n, f in functions.items() if n in ("add", "div", "max", "exp", "bits")
        }
    with jax.enable_x64(dtype == "float64"):
        assert_each_as_jax(functions, all_pairs(SPECIAL, jnp.dtype(dtype)), rtol)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32"])
def test_every_operation_on_integers(dtype):
    limits = np.iinfo(dtype)
    functions = of_table("integers") | casts(bool, np.uint8, np.int32, jnp.bfloat16, np.float32)
    if limits.min == 0:
        del functions["abs"]
    functions["logic"] = lambda x, y: ~(x > 1) & (y > 1) | ((x > 3) ^ (y > 3))
    operands = all_pairs([0, 1, -1, 3, 7, 8, 16, 31, 32, -100, limits.min, limits.max], dtype)
    assert_each_as_jax(functions, operands, 0)


def test_an_integer_scalar_keeps_all_its_bits():
    words = [jnp.arange(5, dtype=jnp.int32)] * 2
    scalars = [jnp.int32(-123456789), jnp.int32(2**31 - 7)]
    ours = by_kernel(lambda: jax_mta.tree_map(jnp.bitwise_xor, words, scalars))
    assert_same_bits(ours, jax.tree.map(jnp.bitwise_xor, words, scalars))


# Continuous, so that a last bit cannot flip a result.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - 0.3 * b,
    lambda a, b: a * b / (1 + jnp.abs(b)),
    lambda a, b: jnp.sqrt(a**2 + 1) * 0.5,
    lambda a, b: jnp.maximum(a, b),
    lambda a, b: jnp.where(a > b, b, a) + 1,
    lambda a, b: jnp.clip(a, -1, 0.5) - b,
    lambda a, b: a - jnp.mean(b),
    lambda a, b: a / (1 + jnp.max(jnp.abs(b), initial=0)),
    lambda a, b: jnp.where(jnp.sum(b * b) > 1e9, a, b * 0.5),
    lambda a, b: jnp.ones_like(a) * jnp.vdot(a, a) / (1 + a.size),
    lambda a, b: jax.jit(jnp.subtract)(a, b),
    lambda a, b: lax.cond(jnp.sum(b * b) >= 0, lambda: a * 2, lambda: b),
    lambda a, b: jnp.flip(a) + b,
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(8))
def test_random_expressions_over_random_trees(seed):
    rng = random.Random(seed)

    def expression():
        # Half of them have the steps that stay with XLA.
        steps = [
            (
                rng.choice(STEPS[: rng.choice([7, 12, 14 if seed % 2 else 7])]),
                n + 2,
                rng.randrange(n + 3),
            )
            for n in range(rng.randint(2, 9))
        ]
        others = rng.sample(range(len(steps) + 2), rng.randint(0, 2))

        def f(*values):
            for step, a, b in steps:
                values += (step(values[a], values[b]),)
            return [values[index] for index in (-1, *others)]

        return f

    functions = [expression() for _ in range(3)]
    sizes = [(0,), (), (1, 1), (7,), (3, 5), (2049,), (2, 3, 700)]
    shapes = [(64,), *rng.choices(sizes, k=rng.randint(1, 6))]
    chosen = [lambda *xs: xs[0] * xs[1], *(rng.choice(functions) for _ in shapes[1:])]
    trees = [random_tree(seed + 10 * n, shapes) for n in range(3)]

    def run(tree_map):
        return jax.jit(lambda *trees: tree_map(lambda f, *xs: f(*xs), chosen, *trees))

    assert "generated" in our_calls(run(jax_mta.tree_map).lower(*trees).as_text())
    ours, expected = run(jax_mta.tree_map)(*trees), run(jax.tree.map)(*trees)
    for a, e in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-5)
