"""The elementwise list operations, against jax.numpy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from support import (
    array_work,
    assert_close,
    assert_routes,
    assert_same_bits,
    assert_same_values,
    by_kernel,
    launches_since,
    our_calls,
    random_tree,
    reference_reasons,
)

import jax_mta
from jax_mta import foreach
from jax_mta._fuse.plan import policy

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16

NAMESAKES = """abs acos asin atan ceil cos cosh exp expm1 floor log log10 log1p log2 reciprocal
    round sign sin sinh sqrt tan tanh trunc zeros_like copy"""
UNARY = {
    **{name: getattr(jnp, name) for name in NAMESAKES.split()},
    "erf": special.erf,
    "erfc": special.erfc,
    "frac": lambda x: x - jnp.trunc(x),
    "lgamma": special.gammaln,
    "neg": jnp.negative,
    "sigmoid": special.expit,
}
BINARY = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "pow": jnp.power,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
}
TERNARY = {
    "addcmul": lambda x, y, z: x + y * z,
    "addcdiv": lambda x, y, z: x + y / z,
    "lerp": lambda x, y, z: x + z * (y - x),
}
MEANINGS = UNARY | BINARY | TERNARY
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.0, 3.0]

every_operation = pytest.mark.parametrize("name", MEANINGS)
every_kernel = pytest.mark.parametrize("name", ["sin", "pow", "copy", "add", "lerp"])


@pytest.fixture(autouse=True)
def kernels_at_any_size(monkeypatch):
    monkeypatch.setattr(policy, "CPU_LIBM_ELEMENTS", np.inf)


def arity(name):
    return 1 + (name not in UNARY) + (name in TERNARY)


def both(name, *trees):
    """Our result, which kernels must have given, and jax.numpy's."""
    ours = by_kernel(lambda: jax.jit(getattr(foreach, name))(*trees))
    return ours, jax.jit(lambda *trees: jax.tree.map(MEANINGS[name], *trees))(*trees)


def random_operands(name, shapes, dtype=F32):
    trees = [random_tree(seed, shapes, dtype) for seed in range(arity(name))]
    return [jax.tree.map(jnp.abs, trees[0]), trees[1]] if name == "pow" else trees


def test_the_table_has_every_public_operation():
    reductions = {"all_finite", "global_max", "global_norm", "max", "norm", "unscale_and_check"}
    assert set(foreach.__all__) == set(MEANINGS) | reductions


@every_operation
def test_special_values(name):
    columns = np.float32(list(itertools.product(SPECIAL, repeat=arity(name)))).T
    ours, theirs = both(name, *([column] for column in columns))
    # lgamma(1) is 0, which jax.scipy misses by a little.
    assert_same_values(ours, theirs, 2e-6, atol=1e-6 * (name == "lgamma"))


@every_operation
@pytest.mark.parametrize("dtype", [F32, jnp.float64])
def test_values(name, dtype):
    with jax.enable_x64(dtype != F32):
        ours, theirs = both(name, *random_operands(name, [(40, 70), (5,), ()], dtype))
        # A sum may cancel, and XLA may fuse a product into it.
        tolerance = 2e-6 if dtype == F32 else 1e-13
        assert_same_values(ours, theirs, tolerance, atol=tolerance)


@every_operation
def test_half_types_are_computed_in_f32_and_rounded_once(name):
    trees = random_operands(name, [(40, 70)] * 2, [BF16, F16])
    ours = by_kernel(lambda: getattr(foreach, name)(*trees))
    wide = getattr(foreach, name)(*jax.tree.map(lambda x: x.astype(F32), trees))
    assert_same_values(ours, [wide[0].astype(BF16), wide[1].astype(F16)], 0)


@pytest.mark.parametrize("name", [*BINARY, *TERNARY])
@pytest.mark.parametrize(
    "other",
    [2, -0.75, np.float32(1.5), jnp.float32(-0.0), [0.5, 3], [np.float32(2), jnp.float32(-1)]],
    ids=["int", "float", "numpy", "device", "per leaf", "per leaf on the device"],
)
def test_scalar_operands(name, other):
    trees = random_operands(name, [(9, 5), (7,)])
    for position in range(1, len(trees)):
        given = [*trees[:position], other, *trees[position + 1 :]]
        spread = [x if isinstance(x, list) else [x, x] for x in given]
        expected = [MEANINGS[name](*leaves) for leaves in zip(*spread, strict=True)]
        ours = by_kernel(lambda given=given: getattr(foreach, name)(*given))
        assert_same_values(ours, expected, 2e-6, atol=1e-6)


@pytest.mark.parametrize("factor", [-2, 0.3, jnp.float32(0.3), [0.5, jnp.float32(4)]], ids=str)
def test_alpha_and_value(factor):
    x, y, z = (random_tree(seed, [(9, 5), (7,)]) for seed in range(3))

    def ours(factor):
        return (
            foreach.add(x, y, alpha=factor),
            foreach.sub(x, y, alpha=factor),
            foreach.addcmul(x, y, z, factor),
            foreach.addcdiv(x, y, z, value=factor),
        )

    def theirs(x, y, z, a):
        return x + a * y, x - a * y, x + a * y * z, x + a * y / z

    factors = factor if isinstance(factor, list) else [factor] * 2
    expected = tuple(map(list, zip(*map(theirs, x, y, z, factors), strict=True)))
    assert_close(by_kernel(lambda: ours(factor)), expected)
    assert_close(by_kernel(lambda: jax.jit(ours)(factor)), expected)


@pytest.mark.parametrize("base", [2, 0.5, jnp.float32(3)], ids=str)
def test_pow_of_a_scalar_base(base):
    tree = random_tree(0)
    assert_close(by_kernel(lambda: foreach.pow(base, tree)), jax.tree.map(lambda x: base**x, tree))


@pytest.mark.parametrize("name", ["sqrt", "abs", "add", "div", "pow", "maximum", "lerp"])
@pytest.mark.parametrize("x64", [False, True])
def test_promotion(name, x64):
    with jax.enable_x64(x64):
        dtypes = [F32, BF16, F16, jnp.int32, jnp.uint8, jnp.complex64, *[jnp.float64] * x64]
        arrays = [jnp.ones(3, dtype) for dtype in dtypes] + [jnp.broadcast_to(2.0, 3)]
        others = [*arrays, 2, 0.5, np.float32(1), jnp.asarray(2.0), BF16(1)]
        rows = list(itertools.product(arrays, *[others] * min(arity(name) - 1, 1)))
        trees = [list(column) for column in zip(*rows, strict=True)]
        trees += [[0.5] * len(rows)] * (name in TERNARY)

        def types(function):
            return [(leaf.dtype, leaf.weak_type) for leaf in jax.eval_shape(function)]

        expected = types(lambda: jax.tree.map(MEANINGS[name], *trees))
        assert types(lambda: getattr(foreach, name)(*trees)) == expected


def test_on_the_cpu_large_leaves_take_xlas_own_tanh(monkeypatch):
    monkeypatch.undo()
    shapes = [(policy.CPU_LIBM_ELEMENTS + extra,) for extra in (-1, 0)]
    tree = jax.device_put(random_tree(0, shapes), jax.devices("cpu")[0])
    assert_close(foreach.tanh(tree), list(map(jnp.tanh, tree)))
    assert_routes({"[0]": None, "[1]": "XLA has"}, foreach.tanh, tree)
    assert_same_bits(by_kernel(lambda: foreach.floor(tree)), list(map(jnp.floor, tree)))


@pytest.mark.parametrize("exponent", [257, jnp.int32(257), 2**24 + 1, np.int64(-3)], ids=str)
def test_an_integer_exponent_keeps_its_parity(exponent):
    tree = [-jnp.ones(2, BF16), -jnp.ones(2)]
    assert_same_bits(foreach.pow(tree, exponent), tree)


def test_a_power_of_zero_has_a_slope_at_zero():
    assert jax.grad(lambda x: foreach.pow([x], 0)[0])(0.0) == 0


def test_a_scalar_is_not_rounded_before_alpha_scales_it():
    assert foreach.add(jnp.array([1, -3], F16), 1e5, alpha=1e-3).tolist() == [101, 97]


def test_a_whole_train_state_can_be_copied():
    tree = {"key": jax.random.key(3), "step": jnp.int32(2), "w": jnp.ones(3)}
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), foreach.copy(tree), tree)))


def test_a_python_scalar_is_rounded_to_the_leafs_dtype():
    tree = [jnp.arange(200, dtype=BF16)]
    assert_same_bits(by_kernel(lambda: foreach.mul(tree, 0.1)), [tree[0] * 0.1])


@every_operation
@pytest.mark.parametrize("dtype", [jnp.int32, jnp.complex64])
def test_integer_and_complex_leaves(name, dtype):
    leaf = np.array([2**24 + 1, 3, 1] if dtype == jnp.int32 else [1 + 2j, -0.5j], dtype)
    trees = [[leaf]] * arity(name)
    try:
        expected = jax.tree.map(MEANINGS[name], *jax.tree.map(jnp.asarray, trees))
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error), match=rf"foreach.{name}: leaf \[0]"):
            getattr(foreach, name)(*trees)
    else:
        with reference_reasons() as reasons:
            assert_same_bits(getattr(foreach, name)(*trees), expected)
        assert len(reasons) == 1 and "no kernel" in reasons[0]


@pytest.mark.parametrize("dtype", [F32, BF16, F16, jnp.int32])
def test_copy_casts(dtype):
    tree = random_tree(0, [(40, 70)] * 3, [F32, BF16, F16])
    assert_same_bits(foreach.copy(tree, dtype), [leaf.astype(dtype) for leaf in tree])


def test_zeros_like_clears_nan():
    assert_same_bits(by_kernel(lambda: foreach.zeros_like(jnp.full(9, jnp.nan))), jnp.zeros(9))


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        ({"a": 1.0}, ValueError, r"differ in structure: leaf \['b']"),
        ({"a": 1.0, "b": np.ones(4)}, ValueError, r"leaf \['b']: other is \(4,\), not a scalar or"),
        ({"a": 1.0, "b": np.ones(1)}, ValueError, r"leaf \['b']: other is \(1,\)"),
        ({"a": "one", "b": 1.0}, TypeError, r"leaf \['a'] of other is <class 'str'>"),
        (np.ones(2), ValueError, r"other is an array of shape \(2,\). It must be a scalar, or"),
        ({"a": None, "b": 1.0}, TypeError, r"leaf \['a'] of other"),
    ],
)
def test_operands_that_do_not_match(other, error, message):
    with pytest.raises(error, match=f"jax_mta.foreach.add: .*{message}"):
        foreach.add({"a": jnp.ones(2), "b": jnp.ones(3)}, other)


def test_alpha_must_be_a_scalar():
    with pytest.raises(ValueError, match=r"leaf \[0]: alpha is \(2,\), not a scalar"):
        foreach.add([jnp.ones(2)], 1.0, alpha=[jnp.ones(2)])


@every_kernel
@pytest.mark.parametrize("donate", [0, ()], ids=["donated", "undonated"])
def test_one_call_with_no_copies(name, donate):
    trees = random_operands(name, [(40, 30), (700,), (600, 500)])
    kept = jax.tree.map(np.array, trees)
    compiled = jax.jit(getattr(foreach, name), donate_argnums=donate).lower(*trees).compile()
    assert len(our_calls(compiled.as_text())) == 1 and array_work(compiled) == []
    before = [leaf.unsafe_buffer_pointer() for leaf in trees[0]]
    after = [leaf.unsafe_buffer_pointer() for leaf in by_kernel(lambda: compiled(*trees))]
    assert (after == before) == (donate == 0)
    assert_same_bits(trees[donate == 0 :], kept[donate == 0 :])


def test_a_moving_average_after_a_step_joins_its_pass():
    tx = jax_mta.adamw(0.1)

    def step(params, state, average, grads):
        updates, state = tx.update(grads, state, params)
        params = jax_mta.apply_updates(params, updates)
        return params, state, foreach.lerp(average, params, 0.01)

    tree = random_tree(0, [(40, 30), (600, 500)])
    compiled = jax.jit(step, donate_argnums=(0, 1, 2)).lower(tree, tx.init(tree), tree, tree)
    compiled = compiled.compile()
    assert our_calls(compiled.as_text()) == ["generated"] and array_work(compiled) == []


@every_kernel
@pytest.mark.parametrize("tree", [{}, None, [np.zeros((0, 3), np.float32), None]], ids=str)
def test_nothing_to_do_emits_no_call(name, tree):
    function, trees = jax.jit(getattr(foreach, name)), [{"only": tree}] * arity(name)
    assert our_calls(function.lower(*trees).as_text()) == []
    assert_same_bits(function(*trees), trees[0])


def test_a_dtype_group_of_empty_leaves_emits_no_call():
    with jax.enable_x64():
        tree = [jnp.ones(3, F32), jnp.ones(0, jnp.float64)]
        assert our_calls(jax.jit(foreach.exp).lower(tree).as_text()) == ["functions"]


@every_kernel
def test_empty_leaves_among_others(name):
    trees = random_operands(name, [(3, 5), (7,)])
    empties = [np.zeros(0, np.float32)] * 1000
    padded = [[tree[0], *empties, tree[1], empties[0]] for tree in trees]
    before = jax_mta.launch_counts()
    ours = by_kernel(lambda: getattr(foreach, name)(*padded))
    assert sum(launches_since(before)[:2]) == 1
    assert_close([ours[0], ours[-2]], jax.tree.map(MEANINGS[name], *trees))


@every_kernel
@pytest.mark.parametrize(
    "shapes",
    [[(n,) for n in (1, 3, 5, 63, 65, 257, 2047, 2049, 300_001)], [(2, 5)] * 130],
    ids=["sizes", "many"],
)
def test_sizes_and_counts(name, shapes):
    assert_same_values(*both(name, *random_operands(name, shapes)), 2e-6, atol=2e-6)


@pytest.mark.parametrize("name", ["pow", "add", "addcmul"])
def test_each_operand_is_read_as_its_own_type(name):
    orders = [[F32, BF16, F16], [BF16, F32, F32], [F16, F16, BF16]][: arity(name)]
    trees = [random_tree(seed, [(40, 70)] * 3, dtypes) for seed, dtypes in enumerate(orders)]
    ours = by_kernel(lambda: getattr(foreach, name)(*trees))
    wide = jax.tree.map(lambda *xs: MEANINGS[name](*(x.astype(F32) for x in xs)), *trees)
    assert_same_values(ours, wide, 2e-6, atol=2e-6)


@every_kernel
@pytest.mark.parametrize("donate", [0, ()], ids=["donated", "undonated"])
def test_one_array_in_several_roles(name, donate):
    def run(function, tree):
        tree = [*tree, tree[0]]
        return function(*[tree, tree[::-1], tree[1:] + tree[:1]][: arity(name)]), tree[1] + 1

    def fresh():
        return [1 + abs(leaf) for leaf in random_tree(0, [(300, 70)] * 2)]

    ours = jax.jit(lambda tree: run(getattr(foreach, name), tree), donate_argnums=donate)
    expected = run(lambda *trees: jax.tree.map(MEANINGS[name], *trees), fresh())
    assert_close(by_kernel(lambda: ours(fresh())), expected)


def test_vmap_over_trees_and_over_weights():
    x, y = (random_tree(seed, [(3, 9, 5), (3, 7)]) for seed in (0, 1))
    weights = jnp.array([0.1, 0.5, 0.9])
    for axes in [(0, 0, 0), (0, None, None), (None, None, 0)]:
        given = [
            jax.tree.map(lambda leaf, axis=axis: leaf[0] if axis is None else leaf, operand)
            for operand, axis in zip((x, y, weights), axes, strict=True)
        ]
        theirs = jax.vmap(lambda x, y, w: list(map(TERNARY["lerp"], x, y, [w, w])), axes)(*given)
        assert_close(by_kernel(lambda: jax.vmap(foreach.lerp, axes)(*given)), theirs)  # noqa: B023


@every_kernel
def test_grad(name):
    def slopes(function):
        def total(*trees):
            return sum(jnp.sum(leaf**2) for leaf in function(*trees))

        return jax.grad(total, range(arity(name)))(*random_operands(name, [(9, 5), (7,)]))

    expected = slopes(lambda *trees: jax.tree.map(MEANINGS[name], *trees))
    assert_close(slopes(getattr(foreach, name)), expected)
