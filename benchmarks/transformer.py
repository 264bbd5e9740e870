"""A GPT-2 with unrolled layers, f32 parameters and bf16 compute, for whole training steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Shapes = dict[str, tuple[int, ...]]


class Transformer(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    context: int
    dtype: Any = jnp.bfloat16  # What it computes in.

    def shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {"tokens": (self.vocabulary, width), "positions": (self.context, width)}
        dense = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        norms = ["norm"]
        for layer in range(self.layers):
            norms += [f"{layer:02}.norm1", f"{layer:02}.norm2"]
            for name, (inputs, outputs) in dense.items():
                shapes[f"{layer:02}.{name}.kernel"] = (inputs * width, outputs * width)
                shapes[f"{layer:02}.{name}.bias"] = (outputs * width,)
        return shapes | {f"{norm}.{part}": (width,) for norm in norms for part in ("gain", "bias")}

    def loss(self, params: Any, tokens: jax.Array, cast_first: bool) -> jax.Array:
        """Casts the whole tree first, or else each weight where it is used, as Flax does."""
        if cast_first:
            params = optax.tree.cast(params, self.dtype)

        def weight(name: str) -> jax.Array:
            return params[name].astype(self.dtype)

        def dense(name: str, x: jax.Array) -> jax.Array:
            return x @ weight(f"{name}.kernel") + weight(f"{name}.bias")

        def norm(name: str, x: jax.Array) -> jax.Array:
            x = jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)
            return x * (1 + weight(f"{name}.gain")) + weight(f"{name}.bias")

        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        x = weight("tokens")[inputs] + weight("positions")[: inputs.shape[1]]
        for layer in range(self.layers):
            qkv = dense(f"{layer:02}.qkv", norm(f"{layer:02}.norm1", x))
            q, k, v = jnp.split(qkv.reshape(*inputs.shape, -1, 64), 3, axis=2)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += dense(f"{layer:02}.out", attended.reshape(x.shape))
            hidden = jax.nn.gelu(dense(f"{layer:02}.up", norm(f"{layer:02}.norm2", x)))
            x += dense(f"{layer:02}.down", hidden)
        logits = (norm("norm", x) @ weight("tokens").T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


GPT2 = Transformer(layers=12, width=768, vocabulary=50_304, context=1024)
SMALL = Transformer(layers=12, width=256, vocabulary=256, context=128)
