"""Packed state and the precision modes on meshes: the same bits as on one device, or a refusal."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import collectives, every_axis_type, make_mesh, on
from support import (
    array_work,
    assert_close,
    assert_routes,
    assert_same_bits,
    by_kernel,
    make_step,
    random_tree,
)

import jax_mta

SHAPES = [(32, 512), (8, 6, 128), (512, 16), (16,)]
WHOLE = [P()] * 4
SPLIT = [P("data", "model"), P(None, "model", "data"), P(("model", "data")), P("model")]
MODES = {
    "rounding": {"stochastic_rounding": True},
    "int8": {"master_weights": True, "moments": "int8"},
}


def two_steps(tx, mesh, specs=None, state_specs=None, shapes=SHAPES, dtype=jnp.bfloat16):
    params, grads = (random_tree(seed, shapes, dtype) for seed in (0, 1))
    if not specs:  # On one of the mesh's devices: platforms differ in the last bits of a power.
        with jax.default_device(mesh.devices.flat[0]):
            step, (params, grads) = jax.jit(make_step(tx)), jax.device_get((params, grads))
            return step(*step(params, tx.init(params), grads), grads)
    state = tx.init(jax.device_put(params, on(mesh, state_specs or specs)))
    params, grads = (jax.device_put(tree, on(mesh, specs)) for tree in (params, grads))
    with jax.set_mesh(mesh):
        step = jax.jit(make_step(tx), donate_argnums=1 if state_specs else (0, 1))
        compiled = step.lower(params, state, grads).compile()
        return step(*step(params, state, grads), grads), compiled


@pytest.mark.sampled
@every_axis_type
@pytest.mark.parametrize("mode", MODES)
def test_shards_have_the_bits_of_one_device(mode, axis_type, devices):
    tx, mesh = jax_mta.adamw(0.1, **MODES[mode]), make_mesh(axis_type, devices)
    ours, compiled = by_kernel(lambda: two_steps(tx, mesh, SPLIT))
    assert_same_bits(ours, two_steps(tx, mesh))
    assert not collectives(compiled) and not array_work(compiled)


@pytest.mark.parametrize("mode", MODES)
def test_given_shardings_change_no_bit(mode):
    tx, mesh = jax_mta.adamw(0.1, **MODES[mode]), make_mesh(AxisType.Auto)
    told = jax_mta.with_shardings(tx, on(mesh, SPLIT))
    ours, compiled = by_kernel(lambda: two_steps(told, mesh, SPLIT))
    assert_same_bits(ours, two_steps(tx, mesh))
    assert not collectives(compiled) and not array_work(compiled)


@pytest.mark.parametrize(
    ("options", "cause"), [(MODES["int8"], "whole blocks"), ({"packed": True}, "is packed")]
)
def test_a_sharding_that_shows_only_when_xla_compiles_may_cost_a_gather(options, cause):
    tx, mesh, shapes = jax_mta.sgd(0.25, 0.5, **options), make_mesh(AxisType.Auto), [(128, 32)]
    (split,) = on(mesh, [P(None, "model")])

    def step(params, state, grads):
        params, grads = jax.lax.with_sharding_constraint((params, grads), split)
        return make_step(tx)(params, state, grads)

    params, grads = (jax.device_get(random_tree(seed, shapes, jnp.bfloat16)) for seed in (0, 1))
    with jax.default_device(mesh.devices.flat[0]):
        state = jax.device_get(tx.init(jax.tree.map(jnp.asarray, params)))
        expected = jax.jit(make_step(tx))(params, state, grads)
    with pytest.warns(jax_mta.PerformanceWarning, match=rf"\(128, 32\) is gathered.*{cause}"):
        assert_same_bits(by_kernel(lambda: jax.jit(step)(params, state, grads)), expected)


def test_rounding_on_shards_of_unequal_size():
    tx, mesh = jax_mta.adamw(0.1, **MODES["rounding"]), make_mesh(AxisType.Auto)
    params, grads = (random_tree(seed, [(9, 7), (5, 3, 6)], jnp.bfloat16) for seed in (0, 1))
    split = on(mesh, [P("data", "model"), P(None, "model", "data")])

    def step(params, state, grads):
        params, grads = (jax.lax.with_sharding_constraint(x, split) for x in (params, grads))
        return make_step(tx)(params, state, grads)

    arguments = jax.device_get((params, tx.init(params), grads))
    with jax.default_device(mesh.devices.flat[0]):
        expected = jax.jit(make_step(tx))(*arguments)
    assert_same_bits(by_kernel(lambda: jax.jit(step)(*arguments)), expected)


@pytest.mark.sampled
@every_axis_type
@pytest.mark.parametrize("mode", MODES)
def test_zero_1(mode, axis_type):
    tx, mesh = jax_mta.apply_if_finite(jax_mta.adamw(0.1, **MODES[mode]), 1), make_mesh(axis_type)
    dtype = [jnp.bfloat16] * 3 + [jnp.float16 if mode == "int8" else jnp.float32]
    ours, compiled = by_kernel(lambda: two_steps(tx, mesh, WHOLE, SPLIT, dtype=dtype))
    assert_same_bits(ours, two_steps(tx, mesh, dtype=dtype))
    assert set(collectives(compiled)) <= {"all-reduce"}


@every_axis_type
def test_shards_that_cut_through_blocks_stay_with_xla(axis_type):
    tx, shapes = jax_mta.sgd(0.25, 0.5, **MODES["int8"]), [(128, 32), (68, 66)]
    mesh = make_mesh(axis_type)
    specs = [P(None, "model"), P("data")]
    ours, _ = two_steps(tx, mesh, specs, shapes=shapes)
    params = jax.device_put(random_tree(0, shapes, jnp.bfloat16), on(mesh, specs))
    arguments, routes = (params, tx.init(params), params), {"[0]": "blocks", "[1]": "blocks"}
    with jax.set_mesh(mesh):
        assert_routes(routes, make_step(tx), *arguments)
    assert_same_bits(ours, two_steps(tx, mesh, shapes=shapes))


def test_scales_take_their_parameters_annotations():
    mesh, tx = make_mesh(AxisType.Auto), jax_mta.adamw(0.1, **MODES["int8"])
    names = {(256, 8, 16): ("data", "model", None), (256, 48): ("data", None), (8,): (None,)}
    boxed = [nn.Partitioned(jnp.ones(shape, jnp.bfloat16), own) for shape, own in names.items()]
    with jax.set_mesh(mesh):
        by_flax = nn.get_sharding(jax.eval_shape(tx.init, boxed), mesh)
        scales = nn.unbox(jax.jit(tx.init, out_shardings=by_flax)(boxed)).scales["nu"]
    assert [x.addressable_data(0).shape for x in scales[:2]] == [(64, 2, 1), (96, 1)]

    by_optax = optax.tree.map_params(
        tx,
        lambda leaf, sharding: None if leaf is None else sharding,
        tx.init(nn.unbox(boxed)),
        nn.get_sharding(boxed, mesh),
        transform_non_params=lambda _: jax.NamedSharding(mesh, P()),
        is_leaf=lambda leaf: leaf is None,
    )
    assert by_optax.scales["nu"][:2] == [x.sharding for x in scales[:2]]


@every_axis_type
def test_packed_with_replicated_parameters(axis_type, devices):
    tx, mesh = jax_mta.adamw(0.1, **MODES["int8"], packed=True), make_mesh(axis_type, devices)
    ours, compiled = by_kernel(lambda: two_steps(tx, mesh, WHOLE))
    assert_same_bits(ours, two_steps(tx, mesh))
    assert not collectives(compiled) and not array_work(compiled)
    for leaf in jax.tree.leaves(ours):
        assert_same_bits(leaf.addressable_data(0), leaf.addressable_data(mesh.size - 1))


@every_axis_type
def test_packed_refuses_sharded_parameters(axis_type):
    tx, mesh, whole = jax_mta.adam(0.1, packed=True), make_mesh(axis_type), random_tree(0, SHAPES)
    split = jax.device_put(whole, on(mesh, SPLIT))
    with pytest.raises(ValueError, match=r"leaf \[0] is split over devices.*shard_map"):
        tx.init(split)
    with pytest.raises(ValueError, match="is split over devices"):
        jax_mta.pack_state(optax.adam(0.1).init(split))
    state = tx.init(jax.device_put(whole, on(mesh, WHOLE)))
    for each in (tx, jax_mta.with_shardings(tx, on(mesh, SPLIT))):
        with jax.set_mesh(mesh), pytest.raises(ValueError, match="is split over devices"):
            jax.jit(make_step(each)).lower(split, state, split)


def test_an_axis_of_one_device_splits_nothing():
    mesh = make_mesh(AxisType.Auto, [[device] for device in jax.devices("cpu")[:2]])
    tx, params = jax_mta.sgd(0.1, 0.9, packed=True), random_tree(0, [(4, 6)])
    placed = jax.device_put(params, on(mesh, [P("model")]))
    new, _ = jax.jit(make_step(tx))(placed, tx.init(placed), placed)
    assert_close(new, [0.9 * params[0]])


def test_inside_shard_map_each_device_packs_its_own_shards():
    mesh = make_mesh(AxisType.Explicit)
    params, grads = (
        jax.device_put(random_tree(seed, SHAPES), on(mesh, [P("data")] * 4)) for seed in (0, 1)
    )

    def train(tx):
        def local(params, grads):
            return make_step(tx)(*make_step(tx)(params, tx.init(params), grads), grads)[0]

        return jax.jit(jax.shard_map(local, mesh=mesh, out_specs=P("data")))(params, grads)

    assert_close(by_kernel(lambda: train(jax_mta.adam(0.1, packed=True))), train(optax.adam(0.1)))
    quantized = by_kernel(lambda: train(jax_mta.adam(0.1, moments="int8")))
    assert_close(quantized, train(optax.adam(0.1)), 0.01)


@every_axis_type
@pytest.mark.filterwarnings("ignore:.*is gathered for the optimizer")
@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="init takes the default devices for the mesh"
)
def test_flaxs_annotations_fit_scales_whose_blocks_are_cut(axis_type):
    mesh, tx = make_mesh(axis_type), jax_mta.adamw(0.1, moments="int8")
    names = None, ("data", "model")  # 16 hidden units on each device.

    def init():
        return tx.init([nn.Partitioned(jnp.ones((64, width)), names) for width in (128, 256)])

    state = jax.jit(init, out_shardings=nn.get_sharding(jax.eval_shape(init), mesh))()
    assert [x.addressable_data(0).shape for x in nn.unbox(state.scales["nu"])] == [(64, 4), (64, 1)]

    def trained():
        kernel = nnx.with_partitioning(nnx.initializers.ones, names)
        model = nnx.Linear(64, 128, kernel_init=kernel, use_bias=False, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, nnx.state(model))
        return model.kernel[...]

    with jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.jit(trained)(), 0.9, 1e-4)
