"""Whole training runs in wall time, without and with jax_mta, and each seed's final result."""

import argparse
import functools
import json
import pathlib
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jax_mta
from benchmarks import ppo, soap_reference
from examples import pinn, train_lm

Run = Callable[[int], float]  # From a seed to the final result.


def _ppo(ours: bool, rounds: int) -> Run:
    library: Any = jax_mta if ours else optax
    tx = optax.chain(optax.clip_by_global_norm(0.5), library.adam(1e-3, eps=1e-5))
    train = jax.jit(jax.vmap(functools.partial(ppo.train, tx, rounds)))
    return lambda seed: float(train(jax.random.split(jax.random.key(seed), 32))[:, -10:].mean())


def _pinn(ours: bool, steps: int) -> Run:
    sizes, soap = pinn.DEFAULTS, jax_mta.soap if ours else soap_reference.soap
    tx = pinn.optimizers(steps, sizes["width"], soap)["SOAP"]
    train = pinn.trainer(tx, steps, sizes["points"])
    return lambda seed: train(pinn.initial(seed, sizes["width"], sizes["blocks"]))[-1][1]


def _demo(name: str, ours: bool, steps: int) -> Run:
    sizes, text = train_lm.DEFAULTS, train_lm.read_text(None)
    model = train_lm.Transformer(len(set(text)), sizes["width"], sizes["layers"])
    tx = train_lm.make_optimizer(jax_mta if ours else optax, steps)
    if name == "soap":
        schedule = optax.warmup_cosine_decay_schedule(0.0, 3e-3, steps // 10, steps)
        soap = (jax_mta.soap if ours else soap_reference.soap)(schedule, weight_decay=0.1)
        tx = optax.chain(optax.clip_by_global_norm(1.0), soap)
    train = train_lm.trainer(tx, model, steps)
    return lambda seed: (
        train(train_lm.batches_of(text, steps, sizes["batch"], sizes["context"], seed), seed).loss
    )


RUNS: dict[str, tuple[Callable[[bool, int], Run], int]] = {
    "PPO with Adam, 32 runs under vmap": (_ppo, 200),
    "the demo with AdamW": (functools.partial(_demo, "adamw"), 1500),
    "the demo with SOAP": (functools.partial(_demo, "soap"), 150),
    "the PINN with SOAP": (_pinn, 400),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_runs", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="regex for a run's name")
    parser.add_argument("--steps", type=train_lm.positive, help="in place of each run's own")
    parser.add_argument("--json", type=pathlib.Path, default="benchmark.json")
    options = parser.parse_args()
    report: dict[str, Any] = {"device": jax.devices()[0].device_kind, "runs": {}}
    for name in filter(re.compile(options.pattern).search, RUNS):
        make, steps = RUNS[name]
        row = report["runs"].setdefault(name, {"steps": options.steps or steps})
        for side in "stock", "ours":
            run, results, times = make(side == "ours", row["steps"]), [], [time.perf_counter()]
            for seed in range(3):  # Only the first compiles.
                results.append(run(seed))
                times.append(time.perf_counter())
            row[side] = {"seconds": np.diff(times).tolist(), "results": results}
            print(name, side, row[side], flush=True)
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
