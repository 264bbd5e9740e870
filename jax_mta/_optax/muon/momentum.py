"""The `update` of `scale_by_muon`, on trees: its scalars, its dtypes and its state."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike
from optax.contrib import MuonDimensionNumbers, MuonState
from optax.contrib import scale_by_muon as stock_scale_by_muon

from jax_mta._base.dtypes import ResultType, promoted
from jax_mta._base.trees import FlatTree, PyTree
from jax_mta._optax import deferred, scaling
from jax_mta._optax.builtin.leaf_step import Step
from jax_mta._optax.builtin.recipe import at_least_f32, bias_correction
from jax_mta._optax.builtin.tree_step import step_leaves
from jax_mta._optax.matrices import shards
from jax_mta._optax.matrices.dimensions import Dimensions
from jax_mta._optax.muon import passes
from jax_mta._optax.muon.coefficients import Coefficients
from jax_mta._optax.muon.directions import MuonOptions
from jax_mta._orthogonal.iteration import first_stage


class Momentum(NamedTuple):
    """The arguments of `scale_by_muon`, but for the dimension numbers."""

    ns_coeffs: Coefficients
    ns_steps: ArrayLike
    beta: ArrayLike
    eps: ArrayLike
    mu_dtype: DTypeLike | None
    nesterov: bool
    adaptive: bool
    preconditioning: str
    iteration_dtype: DTypeLike | None

    def init(self, params: optax.Params) -> MuonState:
        return stock_scale_by_muon(self.ns_coeffs, self.ns_steps, mu_dtype=self.mu_dtype).init(
            params
        )

    def update(
        self,
        grads: FlatTree,
        state: MuonState,
        numbers: Sequence[MuonDimensionNumbers | None],
        per_device: Sequence[bool],
        factor_of: Callable[[int, int], jax.Array] | None = None,
    ) -> tuple[PyTree, MuonState]:
        """The sequences have an entry for each leaf. `factor_of` scales an update by its fans."""
        count = optax.safe_increment(state.count)
        step = Step(passes.MUON, self._scalars(count), count=count, decays={"mu": self.beta})
        leaves = step_leaves(step, grads, None, {"state.mu": state.mu}, 0, self._result_types)
        dimensions, fans, unchecked = [], [], []
        for index, leaf in leaves.items():
            with grads.naming(index):
                if leaf.grad.shape != np.shape(leaf.moments[0]):  # type: ignore[arg-type]
                    raise TypeError("the gradient and state.mu differ in shape")
                own = Dimensions.of(numbers[index], leaf.grad.shape)
                arrays: list = [leaf.grad, *leaf.moments]
                is_a_shard = not per_device[index] and shards.require_replicas(arrays)
                unchecked.append(grads.describe(index) if is_a_shard else "")
            fans.append(own.fans(leaf.grad.shape))
            dimensions.append(own.as_in_muon())

        steps = len(state.ns_coeffs) if np.ndim(state.ns_coeffs) == 2 else self.ns_steps
        options = MuonOptions(
            state.ns_coeffs,
            steps,
            self.eps,
            self.adaptive,
            self.preconditioning,
            first_stage(self.ns_coeffs, np.shape(state.ns_coeffs), self.preconditioning),
            self.iteration_dtype,
        )
        results = passes.run(step, options, list(leaves.values()), dimensions, unchecked)
        # The last pass makes one call for each factor. With a factor for each shape, a stack is
        # applied and freed before the next one is made.
        factors = {each: factor_of(*each) for each in dict.fromkeys(fans)} if factor_of else {}
        updates = {}
        for (index, leaf), own_fans, result in zip(leaves.items(), fans, results, strict=True):
            own_factors = [x for x in (result.dual_norm, factors.get(own_fans)) if x is not None]
            with jax.numpy_dtype_promotion("standard"):
                dtype = promoted(leaf.update_type, factors.get(own_fans)).dtype
            updates[index] = scaling.multiply(result.matrices, own_factors, dtype)
            if not np.issubdtype(dtype, np.complexfloating):
                origin = deferred.origin(leaf.grad)._replace(raw=result.matrices, sums=None)
                noted = origin._replace(factors=deferred.IdentityTuple(own_factors))
                deferred.note(updates[index], noted)
        mu = grads.with_leaves({i: x.mu for i, x in zip(leaves, results, strict=True)})
        return grads.with_leaves(updates), MuonState(count, mu, state.ns_coeffs)

    def _scalars(self, count: jax.Array) -> passes.Scalars:
        beta = at_least_f32(self.beta)
        with jax.numpy_dtype_promotion("standard"):
            weight = 1 / bias_correction(beta, count)
            if not self.nesterov:
                return passes.Scalars(beta, 1 - beta, weight, 0.0)
            ahead = beta / bias_correction(beta, optax.safe_increment(count))
            return passes.Scalars(beta, 1 - beta, ahead, (1 - beta) * weight)

    def _result_types(
        self, flags: int, grad: ResultType | None, param: None, mu: jax.Array, **_: object
    ) -> tuple[ResultType, ...]:
        """Optax's types for a leaf's update and momentum."""
        if grad is None:
            raise ValueError("Muon needs a gradient")
        mu_dtype = None if self.mu_dtype is None else jax.dtypes.canonicalize_dtype(self.mu_dtype)
        types = (grad, promoted(mu), promoted(self.beta), promoted(self.eps))
        return _stock_types(types, mu_dtype, jax.dtypes.canonicalize_dtype(float))


@functools.cache
def _stock_types(
    types: tuple[ResultType, ...], mu_dtype: np.dtype | None, default_float: np.dtype
) -> tuple[ResultType, ...]:
    """`default_float` only tells the cache whether x64 is on."""

    def update(grad: jax.Array, mu: jax.Array, beta: jax.Array, eps: jax.Array) -> tuple:
        numbers = {"weight_dimension_numbers": MuonDimensionNumbers()}  # Older Optax needs them.
        tx = stock_scale_by_muon(ns_steps=1, beta=beta, eps=eps, mu_dtype=mu_dtype, **numbers)
        direction, state = tx.update(grad, tx.init(grad)._replace(mu=mu))
        return direction, state.mu

    shapes = (1, 1), (1, 1), (), ()
    pairs = zip(shapes, types, strict=True)
    stand_ins = [jax.ShapeDtypeStruct(shape, x.dtype, weak_type=x.weak) for shape, x in pairs]
    with jax.numpy_dtype_promotion("standard"):
        return tuple(ResultType(x.dtype, x.weak_type) for x in jax.eval_shape(update, *stand_ins))
