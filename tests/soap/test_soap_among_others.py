"""SOAP in wrappers, under transformations, in NNX and on meshes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import every_axis_type, make_mesh
from soap_steps import arguments, assert_alike, converted, in_f64, settled, types_of
from support import ROOT, assert_same_bits, make_step, random_tree, run_python

import jax_mta
from benchmarks import soap_reference

SMALL = {"w": (4, 6), "b": (3,)}
WRAPPERS = {
    "guard": lambda lib, tx: lib.apply_if_finite(optax.chain(lib.clip_by_global_norm(1.0), tx), 5),
    "Optax's guard": lambda _, tx: optax.apply_if_finite(tx, 5),
    "accumulation": lambda lib, tx: lib.MultiSteps(tx, 2),
    "schedule_free": lambda _, tx: optax.chain(
        optax.clip_by_global_norm(1.0), optax.contrib.schedule_free(tx, 0.1)
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_in_a_wrapper(name):
    ours = WRAPPERS[name](jax_mta, jax_mta.soap(0.1, weight_decay=0.1))
    theirs = WRAPPERS[name](optax, soap_reference.soap(0.1, weight_decay=0.1))
    grads, state, params = arguments(ours, 10, SMALL)
    found, expected = (params, state), (params, converted(state, theirs.init(params)))
    step, their_step = jax.jit(make_step(ours)), jax.jit(make_step(theirs))
    if "guard" in name:  # In the very step that would refresh.
        kept, skipped = step(*found, grads | {"b": grads["b"] * jnp.nan})
        assert_same_bits((kept, skipped.inner_state), (params, state.inner_state))
    for _ in range(3):
        found, expected = step(*found, grads), their_step(*expected, grads)
        assert_alike(found, expected, 1e-4)


def test_a_skipped_first_step_is_taken_again():
    tx, params = jax_mta.apply_if_finite(jax_mta.soap(), 5), random_tree(0, SMALL)
    step, bad = jax.jit(make_step(tx)), jax.tree.map(lambda x: x * jnp.inf, params)
    late = step(*step(params, tx.init(params), bad), params)
    assert_same_bits(late[1].inner_state, step(params, tx.init(params), params)[1].inner_state)


def test_injected_hyperparameters():
    tx = optax.inject_hyperparams(jax_mta.soap)(0.1, b1=0.5, precondition_frequency=5)
    grads, state, params = arguments(tx, 5, SMALL)
    reference = soap_reference.soap(0.1, b1=0.5, precondition_frequency=5)
    updates, new = jax.jit(tx.update)(grads, state, params)
    own = state.inner_state[0]
    assert_alike((updates, new.inner_state[0]), in_f64(reference, grads, own, params))


def test_under_vmap_each_member_has_its_own_count_and_branches_stay():
    tx = jax_mta.scale_by_soap()
    grads, _, params = arguments(tx, 0, {"w": (4, 4)})
    states = [tx.init(params), *(settled(tx.init(params), count, count) for count in (3, 10))]
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *states)
    step, single = jax.jit(jax.vmap(tx.update, (None, 0))), jax.jit(tx.update)
    found = step(grads, stacked)
    for member, state in enumerate(states):
        assert_alike(jax.tree.map(lambda x, i=member: x[i], found), single(grads, state))
    assert step.lower(grads, stacked).as_text().count("stablehlo.case") >= 2


def test_the_derivative_of_a_step():
    ours, theirs = jax_mta.scale_by_soap(), soap_reference.scale_by_soap()
    grads, state, _ = arguments(ours, 3, {"w": (3, 3)})
    found, expected = (
        jax.jit(
            jax.grad(lambda g, tx=tx: tx.update(g, converted(state, tx.init(g)))[0]["w"].sum())
        )(grads)
        for tx in (ours, theirs)
    )
    assert_alike(found, expected, 1e-4)


def test_nnx_trains_and_no_matrix_takes_a_parameters_metadata():
    init = nnx.with_metadata(nnx.initializers.lecun_normal(), note="of the kernel")
    model, x = nnx.Linear(3, 2, kernel_init=init, rngs=nnx.Rngs(0)), random_tree(0, (8, 3))
    optimizer = nnx.Optimizer(model, jax_mta.soap(0.03, weight_decay=0.01), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 4 and "of the kernel" not in str(optimizer.opt_state)


LAYERS = {f"w{number}": (8, 16) for number in range(8)} | {"square": (8, 8), "b": (8,)}


@pytest.mark.sampled
@every_axis_type
@pytest.mark.parametrize("spec", [P(), P("data")], ids=["data parallel", "fsdp"])
def test_on_a_mesh_each_device_refreshes_its_share(axis_type, spec):
    tx, mesh = jax_mta.soap(0.1), make_mesh(axis_type)
    given = arguments(tx, 10, LAYERS)
    placed = jax.tree.map(
        lambda x: jax.device_put(x, NamedSharding(mesh, spec if x.ndim else P())), given
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(tx.update).lower(*placed).compile()
        found = compiled(*placed)
        if axis_type is AxisType.Explicit:
            assert types_of(found) == types_of(placed[:2])
            start = tx.init(placed[2])
            assert types_of(jax.jit(tx.update)(placed[0], start)[1]) == types_of(start)
    assert_alike(found, in_f64(soap_reference.soap(0.1), *given))
    # Of 10 short sides and 8 long ones, each of the 8 devices takes its share.
    shares = re.findall(r"= \(?f32\[(\d+,(?:8|16))\].* sort\(", compiled.as_text())
    assert sorted(shares) == ["1,16", "2,8"]


def test_state_that_was_made_outside_of_an_explicit_mesh():
    tx, mesh = jax_mta.soap(), make_mesh(AxisType.Explicit)
    grads = jax.device_put(random_tree(0, [(4, 4)]), NamedSharding(mesh, P("data")))
    _, state = jax.jit(tx.update)(grads, tx.init(grads))
    assert_alike(state[0].GG[0].matrices[0], 0.05 * np.asarray(grads[0]) @ np.asarray(grads[0]).T)


@pytest.mark.parametrize("check_vma", [False, True])
def test_in_a_shard_map(check_vma):
    tx, mesh = jax_mta.soap(0.1), make_mesh(AxisType.Auto)
    given = arguments(tx, 10, SMALL)
    mapped = functools.partial(jax.shard_map, mesh=mesh, out_specs=P(), check_vma=check_vma)
    found = jax.jit(mapped(tx.update, in_specs=P()))(*jax.device_get(given))
    assert_alike(found, in_f64(soap_reference.soap(0.1), *given))
    cut = jax.tree.map(lambda x: P("model") if x.shape == SMALL["w"] else P(), given)
    with pytest.raises(ValueError, match=r"\['w'\].*each device needs them whole"):
        jax.jit(mapped(tx.update, in_specs=cut))(*jax.device_get(given))


@pytest.mark.long
def test_the_example_does_better_with_soap(tmp_path):
    sizes = "--width=32", "--blocks=1", "--points=256"  # As its help suggests for a CPU.
    done = run_python(
        ROOT / "examples/pinn.py", *sizes, "--plot", tmp_path / "out.png", XLA_FLAGS=""
    )
    assert done.returncode == 0, done.stderr
    adam, soap = map(float, re.findall(r"error (\S+)", done.stdout))
    assert soap < min(adam, 0.1) and (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
