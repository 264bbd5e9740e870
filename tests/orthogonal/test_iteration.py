"""The iteration in half types: how far it is from f64, and the kernel for symmetric products."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from muon_steps import Numbers
from support import distance, make_step, random_tree

import jax_mta
from benchmarks import orthogonality
from jax_mta._launch import targets
from jax_mta._orthogonal import symmetric, trial
from jax_mta._orthogonal.symmetric import SymmetricProduct

ON_GPU = jax.default_backend() == "gpu"
# On a GPU, this many matrices of this size take the kernel for symmetric products.
COUNT, SIDE = (4, 768) if ON_GPU else (1, 192)


def direction(grad, **options):
    tx = jax_mta.scale_by_muon(weight_dimension_numbers=Numbers(-2, -1), **options)
    with jax.default_matmul_precision(None):
        return jax.jit(tx.update)(grad, tx.init(grad))[0]


@pytest.mark.sampled
@pytest.mark.parametrize("preset", ["standard", "polar_express"])
@pytest.mark.parametrize("aspect", [(1, 4), (4, 1), (1, 1)], ids=["wide", "tall", "square"])
def test_f16_is_at_most_half_as_far_from_f64_as_bf16(aspect, preset):
    matrices = orthogonality.synthetic(*(SIDE * each for each in aspect))
    distances = orthogonality.distances(np.stack([*matrices.values()]), preset, ["float16"])
    for name, ours, bf16 in zip(matrices, distances["float16"], distances["bf16"], strict=True):
        assert ours <= bf16 / 2, name


@pytest.mark.long
@pytest.mark.parametrize("preset", ["standard", "polar_express"])
@pytest.mark.parametrize("shape", [(768, 3072), (3072, 768)])
def test_so_it_is_with_the_kernels_rounding(shape, preset, monkeypatch):
    """Rounded factors do not quite commute, so mirroring a triangle adds an error of its own."""

    def mirrored(product, scalars, left, right=None):
        whole = in_full(product, scalars, left, right)
        tiles = np.arange(whole.shape[-1]) // 128
        return jnp.where(tiles[:, None] >= tiles[None], whole, whole.mT)

    in_full = symmetric.in_full
    monkeypatch.setattr(symmetric, "in_full", mirrored)
    stack = np.stack([*orthogonality.synthetic(*shape).values()])
    distances = orthogonality.distances(stack, preset, ["float16"])
    assert (distances["float16"] <= distances["bf16"] / 2).all()


@pytest.mark.sampled
@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
@pytest.mark.parametrize("preset", ["standard", "polar_express"])
def test_f16_is_finite_for_any_finite_gradient(preset, preconditioning):
    noise = np.asarray(random_tree(0, (128, 384)))
    rank_one, one_row = np.outer(noise[:, 0], noise[0]), noise * (np.arange(128) == 3)[:, None]
    kinds = [noise, rank_one, one_row, np.ones_like(noise), np.eye(128, 384), np.eye(128, 384, 383)]
    grads = np.float32(
        [kind * size for kind in kinds for size in (0, 1e-30, 1e-9, 1, 1e6, 1e15, 1e35)]
    )
    grads = np.tile(grads, (1 + ON_GPU, 1, 1))
    options = {
        "ns_coeffs": preset,
        "preconditioning": preconditioning,
        "iteration_dtype": "float16",
    }
    result = np.float64(direction(grads, **options))
    assert np.isfinite(result).all() and not result[0].any()
    norms = np.linalg.norm(result, 2, axis=(1, 2)).reshape(-1, 7)
    assert (norms < 1.3).all() and (norms[:, 3:6] > 0.6).all()


def stacks_on(platform, precision, dtype=jnp.float32, **options):
    tx, params = jax_mta.muon(0.1, **options), jax.ShapeDtypeStruct((8, 16), dtype)
    with jax.default_matmul_precision(precision):
        traced = jax.jit(make_step(tx)).trace(params, jax.eval_shape(tx.init, params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.filterwarnings("ignore::jax_mta.PerformanceWarning")  # The build may lack a platform.
@pytest.mark.parametrize(
    ("platform", "precision", "dtype", "options", "expected"),
    [
        ("cuda", None, jnp.float32, {}, "f16"),
        ("cuda", "bfloat16", jnp.bfloat16, {}, "f16"),
        ("cuda", "highest", jnp.float32, {}, "f32"),
        ("cuda", "tensorfloat32", jnp.bfloat16, {}, "bf16"),
        ("cuda", None, jnp.float32, {"iteration_dtype": jnp.bfloat16}, "bf16"),
        ("cuda", "highest", jnp.float32, {"iteration_dtype": "float16"}, "f16"),
        ("cpu", None, jnp.float32, {}, "f32"),
        ("tpu", None, jnp.bfloat16, {}, "bf16"),
    ],
)
def test_the_dtype_of_the_iteration(platform, precision, dtype, options, expected):
    lines = stacks_on(platform, precision, dtype, **options).splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all(line.endswith(f"x{expected}>") for line in products)
    assert all(("HIGHEST" in x) == (precision == "highest" and expected == "f32") for x in products)


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({}, 2),
        ({"ns_steps": 3}, 2),
        ({"ns_steps": 8}, 4),
        ({"ns_coeffs": "polar_express"}, 3),
        ({"ns_coeffs": "dion"}, 3),
    ],
    ids=str,
)
def test_only_mild_coefficients_get_a_first_stage_of_three(options, stages):
    products = [x for x in stacks_on("cpu", None, **options).splitlines() if "dot_general" in x]
    assert sum("8x16x" in line for line in products) == 2 * stages  # For `R`, and back to `X`.


def on_hopper():
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("the kernel is for Hopper GPUs")


@contextlib.contextmanager
def hopper_or_its_interpreter(shape):
    if ON_GPU:
        yield on_hopper()
        return
    if jax.__version_info__ < (0, 11) or max(shape) > 1000:
        pytest.skip("Pallas's interpreter is too old for the kernel, or too slow for this size")
    from jax.experimental.pallas import mosaic_gpu

    with mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams()):
        yield


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("shape", "product"),
    [
        ((2, 256, 320), SymmetricProduct()),
        ((2, 320, 256), SymmetricProduct(is_tall=True)),
        ((2, 128, 128), SymmetricProduct(scale=0, added=1, diagonal=2)),
        ((2, 384, 384), SymmetricProduct(scale=2, added=0, diagonal=1)),
        ((2, 320, 192), SymmetricProduct(is_tall=True)),
        ((2, 192, 192), SymmetricProduct(scale=2, added=0, diagonal=1)),
        ((1, 4096, 4096), SymmetricProduct(added=1)),
    ],
)
def test_half_of_a_product_gives_the_whole(shape, product, dtype):
    x, scalars = random_tree(0, shape, dtype) / 16, random_tree(1, (shape[0], 3))
    factors = [x + x.mT] * 2 if shape[1] == shape[2] else [x]
    with hopper_or_its_interpreter(shape):
        ours = symmetric.by_halves(product, scalars, *factors)
    exact = symmetric.in_full(product, scalars, *(each.astype(np.float32) for each in factors))
    assert distance(ours, exact) < jnp.finfo(dtype).eps / 2


def test_the_kernel_passes_its_trial():
    with hopper_or_its_interpreter((256,)):
        assert trial.is_right(jax.devices()[0])


def one_wrong_element(*arguments):
    return symmetric.in_full(*arguments).at[1, 3, 200].add(1)


def the_first_matrixs_scalars(product, scalars, *factors):
    return symmetric.in_full(product, scalars[:1], *factors)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (symmetric.in_full, "None"),
        (one_wrong_element, "wrong products"),
        (the_first_matrixs_scalars, "wrong products"),
        (None, "does not take"),
    ],
)
def test_the_trial_finds_a_bad_kernel_from_inside_of_a_trace(kernel, problem, monkeypatch):
    monkeypatch.setattr(symmetric, "by_halves", kernel)
    found = []
    with jax.transfer_guard("disallow"):
        jax.eval_shape(lambda: found.append(trial.kernel_problem.__wrapped__(jax.devices()[0])))
    assert problem in str(found[0])


@pytest.mark.filterwarnings("ignore::jax_mta.PerformanceWarning")  # The build may lack CUDA.
@pytest.mark.parametrize(
    ("shape", "dtype", "is_tried"),
    [
        ((64, 128, 128), "float16", True),
        ((64, 128, 128), "float32", False),
        ((64, 100, 128), "float16", False),
    ],
)
def test_the_trial_runs_only_if_a_stack_can_take_the_kernel(shape, dtype, is_tried, monkeypatch):
    trials = []
    monkeypatch.setattr(targets, "cuda_gpus", lambda _: {"sm_90"})
    monkeypatch.setattr(trial, "kernel_problem", lambda device: trials.append(device) or "a test")
    update = jax.jit(functools.partial(direction, ns_steps=1, iteration_dtype=dtype))
    update.trace(jax.ShapeDtypeStruct(shape, np.float32)).lower(lowering_platforms=("cuda",))
    assert bool(trials) == is_tried


@pytest.mark.gpu
def test_a_large_stack_takes_the_kernel():
    on_hopper()
    tx, params = jax_mta.muon(0.1), random_tree(0, [(SIDE, 2 * SIDE)] * COUNT + [(SIDE, 100)])
    with jax.default_matmul_precision(None):
        found = jax_mta.explain(jax.jit(make_step(tx)), params, tx.init(params), params)
    assert [stack.reason is None for stack in found.stacks] == [True, False]


@pytest.mark.filterwarnings("ignore::jax_mta.PerformanceWarning")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize(("gpu", "expected"), [("gfx90a", "f32"), ("", "f32"), ("gfx942", "f16")])
def test_no_f16_goes_to_matrix_units_that_may_flush_it(gpu, expected, dtype, monkeypatch):
    monkeypatch.setenv("JAX_MTA_GPU_TARGET", gpu)
    products = [x for x in stacks_on("rocm", None, dtype).splitlines() if "dot_general" in x]
    assert products and all(line.endswith(f"x{expected}>") for line in products)
