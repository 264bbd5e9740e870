"""Packed state gives what unpacked state does, in place, under every transformation."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    OPS,
    assert_close,
    assert_one_pass,
    assert_same_bits,
    by_kernel,
    clip_adamw,
    compile_step,
    make_step,
    matrices,
    random_tree,
    train_steps,
)

import jax_mta
from benchmarks.optimizers import STOCK
from jax_mta import pack_state, unpack_state
from jax_mta._native import building, compilers
from jax_mta._optax.formats import packed

SHAPES = {"kernel": (33, 70), "bias": (70,), "three": (3,)}
PARAMS = random_tree(0, SHAPES)


class Packing:
    """Stands for the library, with every optimizer packed."""

    def __getattr__(self, name):
        make = getattr(jax_mta, name)
        if "packed" not in inspect.signature(make).parameters:
            return make
        return lambda *arguments, **options: make(*arguments, **options, packed=True)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", OPS)
def test_the_same_values_in_as_many_passes(name):
    params = random_tree(0, SHAPES, {"kernel": "f4", "bias": jnp.bfloat16, "three": "f4"})
    tx, plain = OPS[name](Packing()), OPS[name](jax_mta)
    ours, expected = by_kernel(lambda: train_steps(tx, params)), train_steps(plain, params)
    assert len(ours[1][1].buffers) == 2
    if name in ("lamb", "lars"):  # Their sums may be taken in another order.
        assert_close(unpack_state(ours), expected)
    else:
        assert_same_bits(unpack_state(ours), expected)
    # The clip's pass takes the other norms too, where it can.
    calls = {"lamb": ["generated"] * 3, "lars": ["generated"] * 3}
    assert_one_pass(compile_step(tx), calls.get(name, ["sum_squares", "generated"]))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name", ["adabelief", "adan", "hand-built", "lamb", "adafactor", "novograd", "sam", "lbfgs"]
)
def test_fuse(name):
    params, stock = random_tree(0, [(128, 130), (70,), ()]), STOCK[name](0.01)
    ours = train_steps(jax_mta.fuse(stock, packed=True), params)
    assert_close(unpack_state(ours), train_steps(stock, params), 2e-5)


def test_state_that_is_swapped_reset_kept_or_read_late():
    def update(grads, state, params):
        (a, b), kept, _, last, late = state
        new_late = jax.tree.map(lambda x, g: x + g, late, grads)
        norm = optax.tree.norm(new_late)
        updates = jax.tree.map(lambda *xs: sum(xs) / norm, grads, a, kept, last, late)
        return updates, ((b, a), kept, optax.tree.zeros_like(grads), grads, new_late)

    def init(params):
        a, b, *others = (random_tree(seed, SHAPES) for seed in range(10, 16))
        return (a, b), *others

    tx = optax.GradientTransformation(init, update)
    ours = by_kernel(lambda: train_steps(jax_mta.fuse(tx, packed=True), PARAMS))
    assert_close(unpack_state(ours), train_steps(tx, PARAMS))


def test_a_buffer_goes_in_place_through_many_calls_and_tables(kernel_args):
    params, tx = random_tree(0, [(2 + i % 3,) for i in range(140)]), jax_mta.adam(0.1, packed=True)
    expected = train_steps(jax_mta.adam(0.1), params, 2)
    for mode in ("4k", "auto"):
        kernel_args(mode)
        assert_same_bits(unpack_state(by_kernel(lambda: train_steps(tx, params, 2))), expected)
    step = jax.jit(make_step(tx), donate_argnums=(0, 1))
    explanation = jax_mta.explain(step, params, tx.init(params), params)
    assert explanation.bytes_moved == explanation.least_bytes == 28 * sum(x.size for x in params)


def test_updates_that_are_read_are_still_not_split_off():
    tx = jax_mta.scale_by_adam(packed=True)
    assert_one_pass(compile_step(tx, tx.update, donate=(0, 1)), ["generated"])


def test_a_state_that_is_not_donated_stays_as_it_is():
    tx = jax_mta.adam(0.1, packed=True)
    state = train_steps(tx, PARAMS)[1]
    before = jax.tree.map(np.array, state)
    for step in (jax.jit(make_step(tx)), make_step(tx)):
        jax.block_until_ready(step(PARAMS, state, PARAMS))
    assert_same_bits(state, before)


@pytest.mark.parametrize("name", ["adam", "lamb"])
@pytest.mark.parametrize("state_axis", [0, None])
def test_vmap_and_scan(name, state_axis):
    def run(library):
        tx = OPS[name](library)

        def member(params, state, grads):
            return jax.lax.scan(lambda c, g: (make_step(tx)(*c, g), None), (params, state), grads)[
                0
            ]

        def first(params, state, grads):
            return make_step(tx)(params, state, jax.tree.map(lambda g: g[0], grads))

        params = random_tree(0, {key: (3, *shape) for key, shape in SHAPES.items()})
        grads = random_tree(1, {key: (3, 2, *shape) for key, shape in SHAPES.items()})
        state = tx.init(PARAMS) if state_axis is None else jax.vmap(tx.init)(params)
        mapped = jax.vmap(first if state_axis is None else member, (0, state_axis, 0))
        return jax.vmap(unpack_state)(jax.jit(mapped)(params, state, grads))

    assert_close(by_kernel(lambda: run(Packing())), run(optax), 2e-6)


def test_grad_and_eager_steps():
    def loss(rate, library):
        tx = library.adam(rate)
        carry = PARAMS, tx.init(PARAMS)
        for seed in (1, 2):
            carry = make_step(tx)(*carry, random_tree(seed, SHAPES))
        return optax.tree.norm(carry[0])

    assert_close(by_kernel(lambda: loss(0.1, Packing())), loss(0.1, optax))
    slope = jax.jit(jax.grad(loss), static_argnums=1)
    assert_close(slope(0.1, Packing()), slope(0.1, optax))


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_skipped_step_changes_nothing_and_costs_no_pass(is_inside):
    if is_inside:
        tx = jax_mta.fuse(jax_mta.apply_if_finite(clip_adamw(jax_mta), 3), packed=True)
    else:
        tx = jax_mta.apply_if_finite(clip_adamw(Packing()), 3)
    params, state = train_steps(tx, PARAMS)
    grads = PARAMS | {"three": jnp.full(3, jnp.nan)}
    new_params, new_state = by_kernel(lambda: jax.jit(make_step(tx))(params, state, grads))
    assert_same_bits((new_params, unpack_state(new_state)[-1]), (params, unpack_state(state)[-1]))
    assert_one_pass(compile_step(tx), ["sum_squares", "generated"])


def test_a_call_with_windows_has_a_reference(monkeypatch):
    def fail(compiler, functor, large):
        raise compilers.CompilerError("it broke")

    monkeypatch.setattr(building, "build", fail)
    with pytest.warns(jax_mta.PerformanceWarning, match="it broke"):
        ours = train_steps(jax_mta.lamb(0.1, packed=True), PARAMS)
    assert_close(unpack_state(ours), train_steps(optax.lamb(0.1), PARAMS))


def test_conversion_is_exact_and_training_goes_on():
    stock, tx = clip_adamw(optax), clip_adamw(Packing())
    params, state = train_steps(stock, PARAMS)
    converted = pack_state(state, like=jax.eval_shape(tx.init, PARAMS))
    assert jax.tree.structure(converted) == jax.tree.structure(tx.init(PARAMS))
    assert_same_bits(unpack_state(converted), state)
    assert optax.tree.get_all_with_path(converted, "count")[0][1] == 3
    ours = by_kernel(lambda: train_steps(tx, params, state=converted))
    assert_close(unpack_state(ours), train_steps(stock, params, state=state))


def test_layout(monkeypatch):
    odd = np.array([0x7FC12345, 0x80000000, 1], np.uint32).view(np.float32)
    others = [None, jnp.ones(()), jnp.ones(0), jnp.ones(2, jnp.complex64), jax.random.key(0)]
    state = [odd, jnp.ones(65, jnp.bfloat16), jnp.full((2, 20), 2.0), jnp.ones(5, bool), *others]
    result = pack_state(state)
    assert list(result.layout) == ["float32[3] bfloat16[65] float32[2,20] bool[5] - - - - -"]
    assert [buffer.size for buffer in result.buffers] == [96, 128, 128]
    assert result.buffers[0][3:].tolist() == [0] * 29 + [2] * 40 + [0] * 24
    assert_same_bits(unpack_state(result)[:-1], state[:-1])

    monkeypatch.setattr(packed, "_MAX_BUFFER_ELEMENTS", 128)
    params, tx = random_tree(0, [(61,), (62,), (63,), (129,)]), jax_mta.sgd(0.1, 0.9, packed=True)
    ours = by_kernel(lambda: train_steps(tx, params))
    assert [buffer.size for buffer in ours[1].buffers] == [128, 64]
    assert_close(unpack_state(ours), train_steps(optax.sgd(0.1, 0.9), params))


def test_bad_input():
    tx = jax_mta.adamw(0.1, mask=matrices, packed=True)
    state = tx.init(PARAMS)
    with pytest.raises(TypeError, match="adam: packed must be True or False"):
        jax_mta.adam(0.1, packed="yes")
    with pytest.raises(ValueError, match=r"not packed\. Convert it with jax_mta\.pack_state"):
        tx.update(PARAMS, unpack_state(state), PARAMS)
    with pytest.raises(ValueError, match="packed already"):
        pack_state(state)
    with pytest.raises(ValueError, match="another tree than `like`"):
        pack_state(optax.adamw(0.1, mask=matrices).init(PARAMS["bias"]), like=state)
    with pytest.raises(ValueError, match="buffers are not those of the state's layout"):
        tx.update(PARAMS, state._replace(buffers=(state.buffers[0][:-32],)), PARAMS)
    with pytest.raises(ValueError, match=r"leaf \['other'] is in only one"):
        tx.update(PARAMS | {"other": jnp.ones(2)}, state, PARAMS | {"other": jnp.ones(2)})
    for shape, message in [((70,), "another shape"), ((2, 33, 70), r"make it float32\[2,33,70]")]:
        other = PARAMS | {"kernel": jnp.ones(shape)}
        with pytest.raises(ValueError, match=rf"\['kernel'].*{message}"):
            jax.jit(tx.update)(other, state, other)
    halves = optax.tree.cast(PARAMS, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"is bfloat16\[70], and this step would make it float32"):
        tx.update(PARAMS, tx.init(halves), halves)
