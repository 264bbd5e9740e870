"""The parameter shapes of the benchmarked trees."""

import collections
import itertools
from collections.abc import Callable

from benchmarks.transformer import GPT2, Shapes


def resnet50() -> Shapes:
    shapes: Shapes = {}

    def convolution(name: str, size: int, inputs: int, outputs: int) -> None:
        shapes[f"{name}.kernel"] = (size, size, inputs, outputs)
        shapes[f"{name}.scale"] = shapes[f"{name}.bias"] = (outputs,)

    convolution("stem", 7, 3, 64)
    channels = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(blocks):
            name = f"stage{stage}.{block}"
            convolution(f"{name}.reduce", 1, channels, width)
            convolution(f"{name}.mix", 3, width, width)
            convolution(f"{name}.expand", 1, width, 4 * width)
            if block == 0:
                convolution(f"{name}.shortcut", 1, channels, 4 * width)
            channels = 4 * width
    return shapes | {"top.kernel": (channels, 1000), "top.bias": (1000,)}


def _llama_projections(layers: int, width: int, kv: int, mlp: int) -> Shapes:
    projections = {
        "q": (width, width),
        "k": (width, kv),
        "v": (width, kv),
        "o": (width, width),
        "gate": (width, mlp),
        "up": (width, mlp),
        "down": (mlp, width),
    }
    return {f"{i:02}.{name}": shape for i in range(layers) for name, shape in projections.items()}


def lora() -> Shapes:
    shapes: Shapes = {}
    for name, (inputs, outputs) in _llama_projections(32, 4096, 1024, 14336).items():
        shapes |= {f"{name}.a": (inputs, 16), f"{name}.b": (16, outputs)}
    return shapes


def llama1b() -> Shapes:
    norms: Shapes = {f"{i:02}.norm{j}": (2048,) for i in range(16) for j in (1, 2)}
    ends: Shapes = {"embedding": (128_256, 2048), "norm": (2048,)}
    return _llama_projections(16, 2048, 512, 8192) | norms | ends


def width960() -> Shapes:
    return _llama_projections(16, 960, 320, 2560)


def stacked1b() -> Shapes:
    """llama1b as in trainers that scan over the layers: each weight is stacked over all of them."""
    layers = collections.defaultdict(list)
    for name, shape in llama1b().items():
        layers[name.rpartition(".")[2]].append(shape)
    return {name: (len(each), *each[0]) if each[1:] else each[0] for name, each in layers.items()}


def ragged(leaves: int = 2000) -> Shapes:
    return {f"{i:04}": (1 + 7919 * i % 16384,) for i in range(leaves)}


def mlp() -> Shapes:
    """Twelve leaves and 10,000 parameters."""
    widths = (27, 45, 45, 45, 45, 45, 10)
    shapes: Shapes = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        shapes |= {f"{layer}.kernel": (inputs, outputs), f"{layer}.bias": (outputs,)}
    return shapes


TREES: dict[str, Callable[[], Shapes]] = {
    "resnet50": resnet50,
    "lora": lora,
    "gpt2": GPT2._replace(vocabulary=50_257).shapes,
    "llama1b": llama1b,
    "ragged": ragged,
    "ragged1000": lambda: ragged(1000),
}
