"""The table of optimizers that drives the shared tests, and helpers for them."""

import contextlib
import inspect
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import _jax_mta.cpu
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from packaging.version import Version

import jax_mta
from jax_mta._base import reporting

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# A block of the docs with a file's name above it belongs to the walk-through, and runs only there.
FILE_BLOCK = re.compile(r"^`([\w/.]+)`\n\n```\w+\n(.*?)```", re.DOTALL | re.MULTILINE)
# Exact in f32. XLA contracts a schedule to an FMA in some programs and on some processors, and a
# rounded one would then differ in a last bit, which shows in f64.
SCHEDULE = optax.linear_schedule(2**-4, 2**-6, 64)
# Older Optax has another Muon, lacks some options, and never advances a schedule of weight decay.
IS_OLD_OPTAX = Version(optax.__version__) < Version("0.2.8")
needs_new_optax = pytest.mark.skipif(IS_OLD_OPTAX, reason="it compares with Optax 0.2.8 or newer")
DECAY = 2**-4 if IS_OLD_OPTAX else SCHEDULE
# Compiler options, for a GPU's command buffers.
CAPTURED = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}
UNCAPTURED = {"xla_gpu_enable_command_buffer": ""}


def matrices(tree):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, tree)


def clip_adamw(library, **options):
    adamw = library.adamw(SCHEDULE, weight_decay=0.1, mask=matrices, **options)
    return optax.chain(library.clip_by_global_norm(1.0), adamw)


def with_extras(
    library, name, *arguments, coupled_weight_decay=0.0, mask=None, maximize=False, **options
):
    """One of our optimizers with its keyword-only options, or the same made from Optax's parts."""
    if library is jax_mta:
        extras = {"coupled_weight_decay": coupled_weight_decay, "mask": mask, "maximize": maximize}
        given = {key: value for key, value in extras.items() if value}
        return getattr(jax_mta, name)(*arguments, **given, **options)
    tx = getattr(optax, name)(*arguments, **options)
    decay = optax.add_decayed_weights(coupled_weight_decay, mask)

    def update(grads, state, params):
        grads = jax.tree.map(jnp.negative, grads) if maximize else grads
        return tx.update(decay.update(grads, decay.init(params), params)[0], state, params)

    return optax.GradientTransformation(tx.init, update)


def clipped(make):
    return lambda lib: optax.chain(lib.clip_by_global_norm(0.5), make(lib))


L2 = {"coupled_weight_decay": 0.3, "mask": matrices, "maximize": True}
RAW = {} if IS_OLD_OPTAX else {"bias_correction_mu": False, "bias_correction_nu": False}

# Each row makes one transformation from either library. Optax refuses f16 with the default eps.
# A new optimizer needs one row, under its own name. Every shared test then takes it in.
OPTIMIZERS = {
    "adam": lambda lib: lib.adam(0.01, eps=1e-4),
    "adam l2": lambda lib: with_extras(lib, "adam", 0.01, eps=1e-4, **L2),
    "adamw": lambda lib: lib.adamw(0.01, eps=1e-4, weight_decay=0.1),
    "nadam": lambda lib: lib.nadam(SCHEDULE, 0.8, 0.99, 1e-4, 1e-3),
    "nadamw": lambda lib: lib.nadamw(0.01, eps=1e-4, weight_decay=DECAY, mask=matrices),
    "scale_by_adam": lambda lib: lib.scale_by_adam(eps=1e-4),
    "amsgrad": lambda lib: lib.amsgrad(SCHEDULE, 0.9, 0.8, eps=1e-4),
    "amsgrad l2": lambda lib: with_extras(lib, "amsgrad", 0.1, 0.8, 0.9, 1e-4, 1e-3, **RAW, **L2),
    "adamax": lambda lib: lib.adamax(SCHEDULE, 0.8, 0.9, eps=1e-4),
    "adabelief": lambda lib: lib.adabelief(0.01, eps=1e-4, eps_root=1e-3, nesterov=True),
    # With these, the second step is the first that is rectified.
    "radam": lambda lib: lib.radam(SCHEDULE, 0.8, 0.25, eps=1e-4, threshold=1.2),
    "adagrad": lambda lib: lib.adagrad(SCHEDULE, eps=1e-4),
    "rmsprop": lambda lib: lib.rmsprop(0.01, eps=1e-4),
    "rmsprop full": lambda lib: lib.rmsprop(SCHEDULE, 0.8, 1e-3, 0.5, False, True, 0.7, True, True),
    "lion": lambda lib: lib.lion(0.01, weight_decay=DECAY, mask=matrices),
    "lamb": lambda lib: lib.lamb(SCHEDULE, eps=1e-4, weight_decay=0.1, mask=matrices),
    "lars": lambda lib: lib.lars(0.5, 0.1, trust_coefficient=0.2, eps=0.01),
    "lars masked": lambda lib: lib.lars(SCHEDULE, DECAY, matrices, 0.2, 0, matrices, 0.8, True),
    "sgd": lambda lib: lib.sgd(0.1),
    "momentum": lambda lib: lib.sgd(SCHEDULE, 0.9),
    "nesterov l2": lambda lib: with_extras(lib, "sgd", 0.1, 0.9, True, **L2),
    "clip+adamw": lambda lib: clip_adamw(lib, eps=1e-4),
    "clip+momentum": clipped(lambda lib: lib.sgd(0.1, 0.9)),
}


def _makes_an_optimizer(export):
    is_function = callable(export) and not inspect.isclass(export)
    return is_function and "learning_rate" in inspect.signature(export).parameters


# Muon and SOAP are not elementwise, and have their own tests.
FACTORIES = [
    x
    for x in jax_mta.__all__
    if _makes_an_optimizer(getattr(jax_mta, x)) and x not in ("muon", "soap")
]
ALL_OPS = _jax_mta.cpu.ALL_OPS.split()
_TWO_PASSES = {"lamb": ["adam_norms", "adam"], "lars": ["sgd_norms", "sgd"]}

# One row for each set of step functors, behind a clip. The last three use more of their functors
# than the rows of the same names do.
OPS = {
    **{
        name: clipped(make) for name, make in OPTIMIZERS.items() if name in [*ALL_OPS, *_TWO_PASSES]
    },
    "adam": OPTIMIZERS["clip+adamw"],
    "sgd": OPTIMIZERS["clip+momentum"],
    "rmsprop": clipped(OPTIMIZERS["rmsprop full"]),
}


def fused(make):
    """Optax's own transformation, which jax_mta fuses."""
    return lambda lib: jax_mta.fuse(make(optax)) if lib is jax_mta else make(optax)


def _for_each(rows):
    return pytest.mark.parametrize("make", rows.values(), ids=rows)


every_optimizer = _for_each(OPTIMIZERS)
every_op = _for_each(OPS | {"fused": fused(OPS["adam"])})
# One op for each number of moments. How leaves get into calls, tables and buffers depends on that
# number, and not on the formula.
OP_BY_MOMENTS = {1: "sgd", 2: "adam", 3: "amsgrad"}
every_layout_of_arrays = _for_each(
    {name: OPS[name] for name in [*OP_BY_MOMENTS.values(), *_TWO_PASSES]}
    | {"fused": fused(OPS["adam"])}
)
# For what depends on the passes that a step takes, and not on its formula.
every_shape_of_step = _for_each(
    {"adam": OPS["adam"], "lamb": OPS["lamb"], "fused": fused(OPS["lamb"])}
)


def calls_of(name):
    """The ops that a row of OPTIMIZERS calls. With no op of its name, it is a form of Adam."""
    clip, _, word = name.split()[0].rpartition("+")
    word = "sgd" if word in ("momentum", "nesterov") else word
    step = _TWO_PASSES.get(word, [word if word in ALL_OPS else "adam"])
    return ["sum_squares"] * bool(clip) + step


SHAPES = {"kernel": (33, 70), "bias": (70,), "gain": ()}


def random_tree(seed, shapes=SHAPES, dtype=jnp.float32):
    """`dtype` is one dtype, or a tree of them."""
    generator = np.random.default_rng(seed)
    shapes, structure = jax.tree.flatten(shapes, is_leaf=lambda node: type(node) is tuple)
    dtypes = jax.tree.leaves(dtype) if isinstance(dtype, list | dict) else [dtype] * len(shapes)
    return structure.unflatten(
        jnp.asarray(np.asarray(generator.normal(size=shape)).astype(leaf_dtype))
        for shape, leaf_dtype in zip(shapes, dtypes, strict=True)
    )


def make_step(tx, apply=optax.apply_updates):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return apply(params, updates), state

    return step


def warm_state(tx, params):
    """A fresh state with moments that are not zero, so that an unread or swapped one shows."""

    def warm(path, leaf):
        name = jax.tree_util.keystr(path)
        if not jnp.issubdtype(leaf.dtype, jnp.inexact) or re.search("hyperparams|ns_coeffs", name):
            return leaf
        return leaf + (1.5 if ".nu_max" in name else 0.75 if ".nu" in name else 0.125)

    return jax.tree.map_with_path(warm, tx.init(params))


def first_step(tx, params, grads, apply=optax.apply_updates):
    return jax.jit(lambda p, g: make_step(tx, apply)(p, warm_state(tx, p), g))(params, grads)


def oracle_step(make, params, grads):
    """Optax's first step, on the CPU, where many leaves compile sooner."""
    return first_step(make(optax), *jax.device_put((params, grads), jax.devices("cpu")[0]))


def launches_since(before):
    return jax_mta.LaunchCounts(*np.subtract(jax_mta.launch_counts(), before).tolist())


def by_kernel(run, but="empty"):
    """Returns `run()`, and requires that kernels ran and that no leaf took the reference.

    `but` is a pattern for the reasons that are expected.
    """
    before = jax_mta.launch_counts()
    with reference_reasons() as reasons:
        result = jax.block_until_ready(run())
    assert sum(launches_since(before)[:2]) > 0, "no kernel ran"
    unexpected = [reason for reason in reasons if not re.search(f"empty|one element|{but}", reason)]
    assert not unexpected, "a leaf took the reference"
    return result


@contextlib.contextmanager
def reference_reasons():
    """Collects the reasons that `explain` would give for leaves that take the reference.

    This is for code that `explain` cannot take, as it is eager or for another platform, and for
    `by_kernel`, where `explain` would compile everything a second time.
    """
    reasons, note = [], reporting.note_reference

    def collect(op, names, reason, *rest, **keywords):
        reasons.append(reason)
        note(op, names, reason, *rest, **keywords)

    with mock.patch.object(reporting, "note_reference", collect):
        yield reasons


def assert_routes(expected, step, *arguments):
    """Requires that `explain` finds these leaves in the step, and no others.

    `expected` has, by path, None for a leaf that takes only kernels, and otherwise some words of
    its reason for the reference.
    """
    routes = jax_mta.explain(step, *arguments).routes
    assert {leaf for route in routes for leaf in route.leaves} == set(expected)
    for leaf, words in expected.items():
        reasons = [route.reason for route in routes if leaf in route.leaves and not route.kernel]
        assert any(words in reason for reason in reasons) if words else not reasons, (leaf, reasons)


def assert_first_step_routes(expected, tx, params, grads):
    assert_routes(expected, make_step(tx), params, jax.eval_shape(tx.init, params), grads)


@contextlib.contextmanager
def compilations():
    """Collects how long each of XLA's compilations takes."""
    durations = []

    def listen(event, duration, **_):
        if event.endswith("/backend_compile_duration"):
            durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def distance(actual, expected):
    """Relative L2 distance between two trees."""
    actual, expected = (
        np.concatenate([np.ravel(x).astype(np.complex128) for x in [0, *jax.tree.leaves(tree)]])
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-300)


def assert_same_types(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (e.shape, e.dtype), jax.tree_util.keystr(path)


def with_wide_moments(expected, actual):
    """Optax's result, but for the moments that we keep in f32 where it has a half type."""

    def widen(path, e, a):
        is_wider = e.dtype.itemsize == 2 and a.dtype == jnp.float32
        name = jax.tree_util.keystr(path)
        may_be = re.search(r"\.(mu|nu|sum_of_squares|trace)", name) and (
            e.dtype == jnp.float16 or "RStdDev" in str(jax.tree.structure(expected))
        )
        return jax.ShapeDtypeStruct(e.shape, a.dtype) if is_wider and may_be else e

    return jax.tree.map_with_path(widen, expected, actual)


def assert_close(actual, expected, tolerance=1e-6):
    """Leaf by leaf, so that a large leaf cannot hide a small one."""
    assert_same_types(actual, expected)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        # A single element can cancel to almost nothing.
        loose = tolerance * (1 if np.size(e) > 8 else 50)
        assert distance(a, e) <= loose, jax.tree_util.keystr(path)


def assert_same_bits(actual, expected):
    assert_same_types(actual, expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(e).tobytes()


def assert_same_values(actual, expected, rtol, atol=0):
    """Element by element. NaN, infinities and the signs of zeros count."""
    assert_same_types(actual, expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, rtol, atol)
        zeros = (a == 0) & (e == 0)
        np.testing.assert_array_equal(np.signbit(a) & zeros, np.signbit(e) & zeros)


def our_calls(text):
    """The ops that lowered or compiled code calls, in order."""
    calls = re.findall(r'(?:custom_call @|custom_call_target=")jax_mta_(\w+)(.*)', text)
    return [op for op, rest in calls if "auxiliary = 1" not in rest]


def array_work(compiled, beyond=128):
    """The instructions of a compiled program, other than ours, that write a non-trivial array."""
    free = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "while", "call"}
    text, work, fused = compiled.as_text(), [], False
    for line in text.splitlines():
        if not line.startswith(" "):
            fused = "fused" in line or "wrapped" in line
        match = re.match(r"\s+(?:ROOT )?%\S+ = (.*?) ([a-z-]+)\(", line)
        if not match or fused or match[2] in free or 'target="jax_mta_' in line:
            continue
        sizes = [
            np.prod([int(n) for n in d.split(",")]) for d in re.findall(r"\[([\d,]+)]", match[1])
        ]
        if max(sizes, default=0) > beyond:  # The scalars of a few leaves are fewer.
            work.append(match[2])
    return work


COMPILED_SHAPES = [(40, 30), (700,), (600, 500), (20, 3, 5)]


def compile_step(tx, step=None, dtype=jnp.float32, grad_dtype=None, donate=(0, 1)):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in COMPILED_SHAPES]
    grads = [jax.ShapeDtypeStruct(shape, grad_dtype or dtype) for shape in COMPILED_SHAPES]
    jitted = jax.jit(step or make_step(tx), donate_argnums=donate)
    return jitted.lower(params, jax.eval_shape(tx.init, params), grads).compile()


def assert_one_pass(compiled, calls, in_order=True):
    assert (list if in_order else sorted)(our_calls(compiled.as_text())) == calls
    assert array_work(compiled) == []
    assert compiled.memory_analysis().temp_size_in_bytes < 16_384


def run_python(*arguments, cwd=ROOT, **environment):
    """A `PYTHONPATH` goes before the inherited one, which may be where the package comes from."""
    paths = [source["PYTHONPATH"] for source in (environment, os.environ) if "PYTHONPATH" in source]
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )


def train_steps(tx, params, steps=3, state=None, apply=optax.apply_updates, donate=()):
    """Jitted steps on random gradients of the parameters' types."""
    step = jax.jit(make_step(tx, apply), donate_argnums=donate)
    state = tx.init(params) if state is None else state
    params, state = jax.tree.map(jnp.copy, (params, state)) if donate else (params, state)
    shapes = jax.tree.map(lambda leaf: leaf.shape, params)
    for seed in range(1, 1 + steps):
        grads = optax.tree.cast_like(random_tree(seed, shapes), params)
        params, state = step(params, state, grads)
    return params, state
