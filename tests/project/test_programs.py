"""The examples and the benchmarks, run as a user runs them."""

import dataclasses
import functools
import json
import math
import re

import jax
import jax.numpy as jnp
import pytest
from building import skip
from support import ROOT, assert_close, by_kernel, launches_since, random_tree, run_python

import jax_mta
from benchmarks.real_steps import real_cases
from benchmarks.transformer import Transformer

EXAMPLE = ROOT / "examples/train_lm.py"


@pytest.mark.sampled(1)
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_example_learns_the_same_with_both_libraries(optimizer):
    sizes = "--steps=30", "--layers=1", "--width=32", "--context=16"
    done = run_python(EXAMPLE, *sizes, "--optimizer", optimizer)
    assert done.returncode == 0, done.stderr
    first = float(re.search(r"step .* loss (\S+)", done.stdout)[1])
    theirs, ours = map(float, re.search(r"final loss +(\S+) +(\S+)", done.stdout).groups())
    assert ours == pytest.approx(theirs, abs=2e-3) and ours < first - 0.3
    theirs, ours = map(float, re.search(r"loss of average +(\S+) +(\S+)", done.stdout).groups())
    assert ours == pytest.approx(theirs, abs=2e-3) and ours < first - 0.3
    norms = list(map(float, re.findall(r" norm (\S+)", done.stdout)))
    assert len(norms) == 40 and norms[20:] == pytest.approx(norms[:20], rel=1e-2, abs=2e-4)
    assert re.search(r"launches_4k=[1-9]", done.stdout)


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), ("short", "5 bytes")])
def test_example_refuses_a_bad_text(content, message, tmp_path):
    if content:
        (tmp_path / "text").write_text(content)
    done = run_python(EXAMPLE, tmp_path / "text")
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.long
def test_fsdp_example_learns_the_same_with_both_libraries():
    done = run_python(ROOT / "examples/train_fsdp.py", "--steps=30", "--layers=1")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    first = float(re.search(r"step .* loss (\S+)", done.stdout)[1])
    theirs, ours = map(float, re.search(r"optax (\S+), jax_mta (\S+)", done.stdout).groups())
    assert ours == pytest.approx(theirs, abs=2e-3) and ours < first - 0.3
    assert re.search(r"launches_4k=[1-9]", done.stdout)


@pytest.mark.long
@pytest.mark.distributed
def test_two_processes_train_to_the_result_of_one():
    done = run_python(ROOT / "examples/two_processes.py")
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"differ by .*launches_4k=[1-9]", done.stdout)) == 2


@pytest.mark.long
@pytest.mark.download
def test_finetuning_a_pretrained_model_gives_optaxs_losses():
    done = run_python(ROOT / "examples/finetune_gpt2.py", "--steps=4", XLA_FLAGS="")
    if "cannot load" in done.stderr:
        skip(f"the model could not be downloaded: {done.stderr}")
    assert done.returncode == 0, done.stderr
    rows = [list(map(float, row)) for row in re.findall(r"\n +\d+ +(\S+) +(\S+)", done.stdout)]
    assert len(rows) == 4 and all(abs(theirs - ours) <= 1e-3 for theirs, ours in rows)
    assert rows[0][0] < 6  # Random weights would give 10.8.
    assert re.search(r"launches_4k=[1-9]|launches_32k=[1-9]", done.stdout)


@pytest.mark.long
@pytest.mark.parametrize("option", ["--jobs=1", "--jobs=2", "--rounds=2"])
def test_benchmark_writes_its_rows_and_draws_them(option, tmp_path):
    path, image = tmp_path / "out.json", tmp_path / "out.png"
    options = ["^adamw/resnet50 jax_mta", "--json", path, option]
    done = run_python("-m", "benchmarks", *options, XLA_FLAGS="")
    assert done.returncode == 0, done.stderr
    report = json.loads(path.read_text())
    (row,) = report["rows"]
    # In rounds, a case has a copy of its own.
    gb_per_s = (row if "rounds" in option else report)["copy_gb_per_s"]
    assert math.isclose(row["limit_us"], 28 * 25_557_032 / gb_per_s / 1e3)
    assert "adamw/resnet50" in done.stdout

    done = run_python("-m", "benchmarks.chart", path, image)
    assert done.returncode == 0 and image.read_bytes().startswith(b"\x89PNG"), done.stderr


# On a GPU, XLA fuses a gradient's last sum into what reads it, and that decides the order of its
# roundings. In bf16, two programs would differ by 4e-3, which could hide an optimizer's fault.
COMPUTE = jnp.float32 if jax.default_backend() == "gpu" else jnp.bfloat16
TINY = Transformer(layers=1, width=64, vocabulary=50, context=8, dtype=COMPUTE)
REAL_CASES = [case for case in real_cases() if "gpt2" in case.name]


def run_case(case, contender):
    """Two updates, with an infinite gradient between them if the step has a guard."""
    params = jax.tree.map(lambda leaf: 0.02 * leaf, random_tree(0, case.shapes))
    # An average starts as the parameters, and one buffer cannot be donated twice.
    state, step = jax.tree.map(jnp.copy, case.init(contender, params)), case.step(contender)
    data = [random_tree(seed, case.shapes) for seed in range(1, 1 + 2 * case.cycle)]
    if case.model:
        data = [jnp.arange(TINY.context + 1)[None]]
    if case.skips_by:
        data.insert(1, jax.tree.map(lambda leaf: leaf * jnp.inf, data[0]))
    for each in data:
        params, state, logged = step(params, state, each)
    return params, state, logged


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore:.*without params:jax_mta.PerformanceWarning")
@pytest.mark.parametrize("case", REAL_CASES, ids=lambda case: case.name)
def test_a_real_steps_contenders_agree_with_optax(case):
    case = dataclasses.replace(case, shapes={"kernel": (33, 70), "bias": (70,)})
    if case.model:
        case = dataclasses.replace(case, shapes=TINY.shapes(), model=TINY)
    expected = run_case(case, "optax")
    # In f32, a last bit in the model moves Adam's first step by about 5e-6.
    tolerance = 1e-4 if case.model and jax.default_backend() == "gpu" else 1e-5
    for contender in case.contenders[1:]:
        run, before = functools.partial(run_case, case, contender), jax_mta.launch_counts()
        # The swap takes the reference where its kernel would lose.
        actual = run() if contender == "jax_mta" else by_kernel(run)
        assert_close(actual, expected, tolerance)
        assert sum(launches_since(before)[:2]) > 0, contender


@pytest.mark.long
def test_ppo_learns_with_both_libraries(tmp_path):
    path = tmp_path / "out.json"
    done = run_python("-m", "benchmarks.whole_runs", "PPO", "--steps=20", "--json", path)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(path.read_text())["runs"].values()
    # With random pushes, the pole falls in one step of 22.
    assert max(*row["stock"]["results"], *row["ours"]["results"]) < 1 / 50


@pytest.mark.long
def test_quality_benchmark_trains(tmp_path):
    sizes = "--steps=20", "--seeds=1", "--layers=1", "--width=32"
    done = run_python("-m", "benchmarks.quality", "8 bits", *sizes, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    losses = json.loads((tmp_path / "out.json").read_text())
    assert len(losses) == 2 and all(curve[-1] < curve[0] - 0.1 for (curve,) in losses.values())
