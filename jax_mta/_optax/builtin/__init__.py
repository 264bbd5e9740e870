"""Turns a rule into an Optax transformation. Most files in `optimizers` need only these names."""

from jax_mta._ir.rule import rule as rule
from jax_mta._optax.builtin.factory import AdamOptions as AdamOptions
from jax_mta._optax.builtin.factory import Options as Options
from jax_mta._optax.builtin.factory import built_in as built_in
from jax_mta._optax.builtin.leaf_step import COUPLED_DECAY as COUPLED_DECAY
from jax_mta._optax.builtin.recipe import Recipe as Recipe
from jax_mta._optax.builtin.recipe import StepInfo as StepInfo
from jax_mta._optax.builtin.recipe import bias_correction as bias_correction
