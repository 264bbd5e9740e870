"""Masks and labels that are mapped from `nnx.state`, whose leaves are still in their variables."""

import jax
import optax
import pytest
from flax import nnx
from muon_steps import Numbers, muon
from support import assert_close, by_kernel, fused

import jax_mta

# What a tree holds for a matrix and for a vector, and an optimizer that takes such a tree.
USES = {
    "mask": ((True, False), lambda tree: lambda lib: lib.adamw(0.1, weight_decay=0.5, mask=tree)),
    "trust mask": ((True, False), lambda tree: lambda lib: lib.lars(0.1, trust_ratio_mask=tree)),
    "dimension numbers": (
        (Numbers(), None),
        lambda tree: lambda lib: muon(lib, 0.1, muon_weight_dimension_numbers=tree),
    ),
    "fused mask": (
        (True, False),
        lambda tree: fused(lambda lib: lib.adamw(0.1, weight_decay=0.5, mask=tree)),
    ),
    "fused labels": (
        ("a", "b"),
        lambda tree: fused(
            lambda _: optax.partition({"a": optax.adam(1), "b": optax.sgd(1)}, tree)
        ),
    ),
}
every_use = pytest.mark.parametrize(("values", "use"), USES.values(), ids=USES)


def make_model():
    return nnx.Linear(4, 6, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))


def mapped(values, unwrap=lambda state: state):
    state = unwrap(nnx.state(make_model(), nnx.Param))
    return jax.tree.map(lambda leaf: values[leaf.ndim < 2], state)


def one_step(tx):
    model = make_model()
    optimizer, grads = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.state(make_model(), nnx.Param)
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
    return jax.tree.leaves(nnx.state(model))


@every_use
def test_the_error_names_the_cure(values, use):
    with pytest.raises(ValueError, match=r"Unwrap a mask or labels with nnx\.pure") as raised:
        one_step(use(mapped(values))(jax_mta))
    assert "in only one" not in str(raised.value)


@every_use
def test_the_cure_gives_optaxs_values(values, use):
    make = use(mapped(values, getattr(nnx, "as_pure", None) or nnx.pure))
    assert_close(by_kernel(lambda: one_step(make(jax_mta))), one_step(make(optax)), 1e-4)


@pytest.mark.parametrize("options", [{"moments": "int8"}, {"packed": True}], ids=str)
def test_stored_formats_name_the_cure_too(options):
    with pytest.raises(ValueError, match=r"variables are in mask, but not in updates.*nnx\.pure"):
        one_step(jax_mta.adamw(0.1, mask=mapped((True, False)), **options))
