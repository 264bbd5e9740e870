"""Compiles GPT-2's step for 8 H100s, on a machine that needs no GPU, and reads the programs.

`python -m benchmarks.topology` needs JAX's CUDA plugin and jax_mta's CUDA module. Nothing runs.
"""

import argparse
import collections
import json
import math
import os
import pathlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import xla_client

import jax_mta
from benchmarks.muon import hidden_matrices, make_muon
from benchmarks.transformer import GPT2, Transformer

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""
CONTENDERS = "optax", "jax_mta", "decorator"


class Layout(NamedTuple):
    mesh: tuple[int, int]  # The sizes of the axes "data" and "model".
    params: Callable[[int], P]  # By an array's rank.
    state: Callable[[int], P]


def _whole(rank: int) -> P:
    return P()


def _rows(rank: int) -> P:
    return P(*["data"][:rank])


def _blocks(rank: int) -> P:
    return P(*["data", "model"][2 - rank :])


LAYOUTS = {
    "data-parallel": Layout((8, 1), _whole, _whole),
    "fsdp": Layout((8, 1), _rows, _rows),
    "fsdp+tensor": Layout((4, 2), _blocks, _blocks),
    "zero-1": Layout((8, 1), _whole, _rows),
}
OFFLOADED, ONE_DEVICE = "offloaded", "one-device"


def _placed(tree: Any, mesh: Any, spec: Callable[[int], P], memory: str | None = None) -> Any:
    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, spec(leaf.ndim), memory_kind=memory if leaf.ndim else None)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(placed, tree)


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def _optimizer(model: Transformer, contender: str) -> tuple[Any, Any, Any]:
    """Clip and AdamW, with the shapes of the parameters and of the state."""
    library: Any = jax_mta if contender == "jax_mta" else optax
    tx = optax.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3))
    params = {name: jax.ShapeDtypeStruct(x, jnp.float32) for name, x in model.shapes().items()}
    return tx, params, jax.eval_shape(tx.init, params)


def _traced(step: Any, contender: str, params: Any, state: Any, data: Any) -> Any:
    step = jax_mta.fuse(step) if contender == "decorator" else step
    kept = _shardings(params), _shardings(state), None
    return jax.jit(step, out_shardings=kept, donate_argnums=(0, 1)).trace(params, state, data)


def whole_step(model: Transformer, layout: Layout, contender: str, devices: Any) -> dict[str, Any]:
    """With a logged norm, and one sequence for each device along "data"."""
    mesh = Mesh(np.reshape(devices, layout.mesh), ("data", "model"))
    tx, params, state = _optimizer(model, contender)
    norm = jax_mta.global_norm if contender == "jax_mta" else optax.tree.norm

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(model.loss)(params, tokens, False)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, (loss, norm(grads))

    tokens = jax.ShapeDtypeStruct((layout.mesh[0], model.context + 1), jnp.int32)
    rows = zip((params, state, tokens), (layout.params, layout.state, _rows), strict=True)
    traced = _traced(step, contender, *(_placed(tree, mesh, spec) for tree, spec in rows))
    compiled = traced.lower().compile()
    return _figures(compiled.as_text(), compiled.memory_analysis())


def offloaded_update(model: Transformer, contender: str, devices: Any) -> dict[str, Any]:
    """FSDP with the state in host memory. There is no model, whose peak would hide the update's."""
    tx, params, state = _optimizer(model, contender)
    # JAX drops the kinds of memory on a topology's devices, so XLA gets the program directly.
    mesh, count = AbstractMesh((len(devices),), ("data",)), len(devices)
    params, on_host = _placed(params, mesh, _rows), _placed(state, mesh, _rows, "pinned_host")

    def step(params: Any, state: Any, grads: Any) -> Any:
        state = jax.device_put(state, _shardings(_placed(state, mesh, _rows, "device")))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), jax.device_put(state, _shardings(on_host)), 0

    lowered = _traced(step, contender, params, on_host, params).lower(lowering_platforms=("cuda",))
    options = get_compile_options(1, count, np.arange(count)[None])
    placed = xla_client.DeviceList(tuple(devices))
    compiled = devices[0].client.compile(lowered.compiler_ir(), placed, options)
    return _figures(compiled.hlo_modules()[0].to_string(), compiled.get_compiled_memory_stats())


def muon_update(model: Transformer, layout: Layout, contender: str, devices: Any) -> dict[str, Any]:
    """The hidden matrices alone, so that every product and every exchange is Muon's."""
    mesh = Mesh(np.reshape(devices, layout.mesh), ("data", "model"))
    shapes = hidden_matrices(model.shapes())
    tx = make_muon(shapes, contender)
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, 0

    state = jax.eval_shape(tx.init, params)
    state = _placed(state, mesh, lambda rank: layout.state(rank) if rank == 2 else P())
    params = _placed(params, mesh, layout.params)
    compiled = _traced(step, contender, params, state, params).lower().compile()
    text = compiled.as_text()
    figures = _figures(text, compiled.memory_analysis()) | {"flops": _flops(text)}
    del figures["leaves_left_to_xla"]  # That counts AdamW's roots.
    return figures


def _flops(text: str) -> int:
    """Those of a device's matrix products, where a symmetric one counts in full."""
    shapes = dict(re.findall(r"%(\S+) = \(?\w+\[([\d,]*)]", text))
    total = 0
    for line in text.splitlines():
        if not re.search(r' dot\(|target="(__cublas|mosaic_gpu)', line):
            continue
        result, *operands = (
            [*map(int, filter(None, shapes.get(name, "").split(",")))]
            for name in re.findall(r"%([^\s,)]+)", line)
        )
        if axis := re.search(r'lhs_contracting_dim\w*(?:={|":\[")(\d)', line):
            total += 2 * math.prod(result) * operands[0][int(axis[1])]
        else:
            total += 2 * math.prod(result) * max(max(x[1:]) for x in operands if len(x) == 3)
    return total


def _figures(text: str, memory: Any) -> dict[str, Any]:
    counts, sizes = collections.Counter[str](), collections.Counter[str]()
    pattern = r"= (.*?) (all-[a-z-]+?|collective-[a-z]+|reduce-scatter)(?:-done)?\("
    for types, name in re.findall(pattern, text):
        if not name.endswith("-start"):
            counts[name] += 1
            for bits, shape in re.findall(r"[a-z](\d+)\[([\d,]*)]", types):
                sizes[name] += int(bits) // 8 * math.prod(map(int, filter(None, shape.split(","))))
    # Only AdamW takes the root of a whole array.
    roots = re.findall(r"= f32\[[\d,]*\d\d[\d,]*]\S* sqrt\(", text)
    return {
        "calls": dict(collections.Counter(re.findall(r'target="jax_mta_(\w+)', text))),
        "leaves_left_to_xla": len(roots),
        "collectives": dict(counts),
        "collective_bytes": dict(sizes),
        "copies": len(re.findall(r"= \w+\[[\d,]+]\S* copy\(", text)),
        "temporary_bytes": memory.temp_size_in_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*LAYOUTS, OFFLOADED]
    parser.add_argument("layouts", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--layers", type=int, default=GPT2.layers)
    parser.add_argument(
        "--muon", action="store_true", help="Muon's update, in the place of the step"
    )
    parser.add_argument("--json", type=pathlib.Path, help="write the figures there too")
    options = parser.parse_args()
    if unknown := set(options.layouts) - set(names):
        parser.error(f"no such layout: {', '.join(sorted(unknown))}")

    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    os.environ["JAX_MTA_GPU_TARGET"] = "sm_90"  # For the offloaded update, which has no devices.
    found = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x8")
    model, report = GPT2._replace(layers=options.layers), collections.defaultdict[str, Any](dict)
    layouts, devices = dict(LAYOUTS), found.devices
    if options.muon:
        layouts[ONE_DEVICE] = Layout((1, 1), _whole, _whole)
        options.layouts = [ONE_DEVICE, *(name for name in options.layouts if name != OFFLOADED)]
    for name in options.layouts:
        for contender in CONTENDERS:
            if options.muon:
                used = devices[: math.prod(layouts[name].mesh)]
                report[name][contender] = muon_update(model, layouts[name], contender, used)
            elif name == OFFLOADED:
                report[name][contender] = offloaded_update(model, contender, devices)
            else:
                report[name][contender] = whole_step(model, LAYOUTS[name], contender, devices)
            print(name, contender, report[name][contender], flush=True)
    if options.json:
        options.json.write_text(json.dumps(report))


if __name__ == "__main__":
    main()
