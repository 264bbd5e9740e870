"""`fuse` finds an optimizer's equal products, and gives the same values from stacks."""

import collections
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives, every_axis_type, make_mesh
from muon_steps import Numbers, flops, history
from support import IS_OLD_OPTAX, array_work, assert_close, make_step, random_tree

import jax_mta

SHAPES = {f"{i}{j}": x for i in range(4) for j, x in enumerate([(16, 40), (40, 16), (16, 16)])}


def newton_schulz(x, dtype=jnp.float32):
    """As people write it, and as Keras has it."""
    is_tall, x = x.shape[0] > x.shape[1], x.astype(dtype)
    x = x.T if is_tall else x
    x = x / (jnp.linalg.norm(x) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.T if is_tall else x).astype(jnp.float32)


def by_leaf(f):
    return optax.stateless_with_tree_map(lambda x, _: f(x))


def muon(f=newton_schulz):
    return optax.chain(optax.trace(0.9, nesterov=True), by_leaf(f), optax.scale(-0.1))


def scion(x):
    """A spectral norm by power iteration until it settles, which differs between the leaves."""

    def step(carry):
        v = x.T @ (x @ carry[0])
        return v / jnp.linalg.norm(v), jnp.linalg.norm(v), carry[1]

    start = jnp.ones(x.shape[1]), 1.0, 0.0
    _, square, _ = jax.lax.while_loop(lambda c: jnp.abs(c[1] - c[2]) > 0.1 * c[1], step, start)
    return newton_schulz(x) / jnp.sqrt(square)


def kron(one_cond):
    """Has two factors for each leaf, which take in noise and the gradient in every other step."""

    def refreshed(factors, g, key):
        (left, right), noise = factors, jax.random.normal(key, g.shape)
        a = left @ g @ right.T
        b = jax.scipy.linalg.solve_triangular(left.T, noise, lower=True)
        slopes = a @ a.T - b @ b.T, a.T @ a - b.T @ b
        pairs = zip(factors, slopes, strict=True)
        return tuple(q - 0.1 * jnp.triu(x) @ q / jnp.abs(x).sum(0).max() for q, x in pairs)

    def update(grads, state, params=None):
        count, factors = state
        keys = dict(zip(grads, jax.random.split(jax.random.key(count), len(grads)), strict=True))

        def refresh(*arguments):
            return jax.tree.map(lambda g, q, key: refreshed(q, g, key), *arguments)

        def maybe(g, q, key):
            return jax.lax.cond(count % 2 == 0, refresh, lambda g, q, key: q, g, q, key)

        factors = (
            maybe(grads, factors, keys) if one_cond else jax.tree.map(maybe, grads, factors, keys)
        )
        updates = jax.tree.map(
            lambda g, q: -0.1 * q[0].T @ q[0] @ g @ q[1].T @ q[1], grads, factors
        )
        return updates, (count + 1, factors)

    def init(params):
        return jnp.int32(0), jax.tree.map(lambda x: tuple(map(jnp.eye, x.shape)), params)

    return optax.GradientTransformation(init, update)


def loop_over_the_tree(tree, _):
    def step(_, tree):
        return jax.tree.map(lambda x: 1.5 * x - 0.5 * x @ x.T @ x, tree)

    return jax.lax.fori_loop(0, 4, step, jax.tree.map(lambda x: x / jnp.linalg.norm(x), tree))


OPTIMIZERS = {
    "stock": optax.contrib.muon(0.1, weight_decay=0.1),
    "by hand": muon(),
    "scion": muon(scion),
    "qr": muon(lambda x: (q := jnp.linalg.qr(x @ x.T + jnp.eye(len(x)))[0]) @ q @ x),
    "kron": kron(one_cond=False),
    "kron with one cond": kron(one_cond=True),
    "a norm in between": optax.chain(muon(), optax.clip_by_global_norm(0.1), muon()),
    "one loop": optax.stateless(loop_over_the_tree),
    "guarded": optax.apply_if_finite(muon(), 3),
    "accumulated": optax.MultiSteps(muon(), 2),
}
if not IS_OLD_OPTAX:
    OPTIMIZERS |= {
        "stock with a table": optax.contrib.muon(0.1, ns_coeffs="dion", preconditioning="aol"),
        "stock, spectral": optax.contrib.muon(0.1, preconditioning="spectral", adaptive=True),
    }


def explained(step, tx, shapes=SHAPES):
    params = random_tree(0, shapes)
    return jax_mta.explain(jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params), params)


@pytest.mark.sampled
@pytest.mark.parametrize("decorates", [False, True], ids=["fuse(tx)", "decorator"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_equal_leaves_go_on_stacks(name, decorates):
    tx = OPTIMIZERS[name]
    step = jax_mta.fuse(make_step(tx)) if decorates else make_step(jax_mta.fuse(tx))
    if (name, decorates) != ("one loop", True):  # There it could be a loop over a model's layers.
        sizes = [stack.matrices for stack in explained(step, tx).stacks]
        assert len(sizes) >= 3 and min(sizes) >= 4
    assert_close(history(tx, SHAPES, step=step), history(tx, SHAPES), 2e-4)


@pytest.mark.parametrize("name", ["stock", "by hand"])
def test_xla_has_no_work_for_each_leaf_of_a_whole_step(name):
    tx = OPTIMIZERS[name]

    def work(layers):
        def step(params, state, scale):
            grads = jax.grad(lambda params: scale * jax_mta.global_norm(params))(params)
            return make_step(tx)(params, state, jax.lax.optimization_barrier(grads))

        shapes = {f"{i}{j}": x for i in range(layers) for j, x in enumerate([(64, 96), (96, 64)])}
        params = random_tree(0, shapes)
        lowered = jax.jit(jax_mta.fuse(step), donate_argnums=(0, 1)).lower(
            params, tx.init(params), 2.0
        )
        plain = jax.jit(jax.grad(jax_mta.global_norm)).lower(params)
        whole, model = (
            collections.Counter(array_work(x.compile(), 2000)) for x in (lowered, plain)
        )
        return whole.total() - model.total()

    assert work(14) - work(4) <= 6  # A GPU's autotuner takes a few kernels more or less.


def test_the_users_dtype_is_kept():
    tx = muon(functools.partial(newton_schulz, dtype=jnp.bfloat16))
    params = random_tree(0, SHAPES)
    text = jax.jit(make_step(jax_mta.fuse(tx))).lower(params, tx.init(params), params).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) <= 3 * 15 and all(
        "tensor<4x16x" in x and "f32>" not in x for x in products
    )


def test_explain_names_the_leaves_and_orthogonalize():
    found = explained(make_step(jax_mta.fuse(OPTIMIZERS["stock"])), OPTIMIZERS["stock"])
    assert any("jax_mta.orthogonalize" in line for line in found.advice)
    assert [f"['{i}0']" in leaf for i, leaf in enumerate(found.stacks[0].leaves)] == [True] * 4
    assert not explained(make_step(jax_mta.fuse(OPTIMIZERS["kron"])), OPTIMIZERS["kron"]).advice


def test_a_rare_branch_stays_a_branch():
    tx, params = jax_mta.fuse(OPTIMIZERS["kron"]), random_tree(0, SHAPES)
    text = jax.jit(make_step(tx)).lower(params, tx.init(params), params).as_text()
    assert text.count("stablehlo.case") == 3


def test_a_cheap_product_of_large_leaves_stays_as_it_is():
    tx = jax_mta.fuse(by_leaf(lambda x: x[:, :2] @ x[:2]))
    params = [jax.ShapeDtypeStruct((2048, 2048), jnp.float32)] * 2
    found = jax_mta.explain(jax.jit(make_step(tx)), params, (), params)
    assert not found.stacks and "would take longer than it saves" in str(found)


def test_products_that_are_not_the_optimizers_stay_as_they_are():
    tx = optax.sgd(0.1)

    def step(params, state, batch):
        def model(params):
            return sum(jnp.tanh(batch @ x).sum() for x in params)

        params, state = make_step(tx)(params, state, jax.grad(model)(params))
        return params, state, model(params)

    params, batch = random_tree(0, [(16, 40)] * 4), random_tree(1, (8, 16))
    assert not jax_mta.explain(jax.jit(jax_mta.fuse(step)), params, tx.init(params), batch).stacks


def test_under_vmap():
    tx, members = OPTIMIZERS["stock"], random_tree(0, {k: (3, *x) for k, x in SHAPES.items()})
    found, expected = (
        jax.jit(jax.vmap(make_step(each)))(members, jax.vmap(tx.init)(members), members)
        for each in (jax_mta.fuse(tx), tx)
    )
    assert_close(found, expected, 1e-4)


def on_mesh(mesh, spec, tx, shapes):
    params = random_tree(0, shapes)
    values = params, tx.init(params), random_tree(1, shapes)
    where = jax.tree.map(lambda x: NamedSharding(mesh, spec if x.ndim > 1 else P()), values)
    return values, jax.device_put(values, where)


@pytest.mark.parametrize(
    ("axis_type", "spec", "expected"),
    [
        (AxisType.Auto, P(("data", "model")), {"all-to-all": 2}),
        (AxisType.Auto, P(), {"all-gather": 1}),
        (AxisType.Explicit, P(), {"all-gather": 1}),
        (AxisType.Explicit, P(("data", "model")), {"all-to-all": 2}),
    ],
)
def test_a_mesh_shares_them_out_with_no_collective_in_the_iteration(axis_type, spec, expected):
    mesh, tx, shapes = make_mesh(axis_type), OPTIMIZERS["stock"], [(16, 48)] * 8
    if (
        axis_type == AxisType.Explicit and spec != P()
    ):  # JAX refuses the products of a split matrix.
        split = functools.partial(jax.sharding.reshard, out_shardings=spec)
        whole = functools.partial(jax.sharding.reshard, out_shardings=P())
        plain, tx = muon(), muon(lambda x: split(newton_schulz(whole(x))))
    else:
        plain = tx
    values, placed = on_mesh(mesh, spec, plain, shapes)
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax_mta.fuse(make_step(tx))).lower(*placed).compile()
    values = jax.device_put(values, jax.devices("cpu")[0])
    alone = jax.jit(make_step(plain)).lower(*values).compile()
    assert collectives(compiled) == expected and flops(compiled) == flops(alone) / 8
    assert_close(compiled(*placed), alone(*values), 1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["kron", "kron with one cond", "scion"])
def test_state_of_other_shapes_on_a_mesh(name):
    tx = OPTIMIZERS[name]
    values, placed = on_mesh(make_mesh(AxisType.Auto), P("data"), tx, SHAPES)
    assert_close(
        jax.jit(make_step(jax_mta.fuse(tx)))(*placed), jax.jit(make_step(tx))(*values), 2e-4
    )


@every_axis_type
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_shard_map(axis_type, check_vma):
    mesh, tx = make_mesh(axis_type), muon()
    values, placed = on_mesh(mesh, P(), tx, [(16, 48)] * 8)
    step = jax.shard_map(
        make_step(jax_mta.fuse(tx)), mesh=mesh, in_specs=P(), out_specs=P(), check_vma=check_vma
    )
    compiled = jax.jit(step).lower(*placed).compile()
    assert collectives(compiled) == ({"all-gather": 1} if check_vma else {})
    assert_close(compiled(*placed), jax.jit(make_step(tx))(*values), 1e-4)


def test_experts_on_a_mesh_are_not_gathered():
    tx = optax.contrib.muon(0.1, muon_weight_dimension_numbers=lambda _: [Numbers(1, 2)] * 2)
    _, placed = on_mesh(make_mesh(AxisType.Auto), P(("data", "model")), tx, [(8, 16, 48)] * 2)
    assert not collectives(jax.jit(make_step(jax_mta.fuse(tx))).lower(*placed).compile())
