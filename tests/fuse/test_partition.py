"""The partitioner, on random mixes of rules and leaves. Nothing is compiled here."""

import hypothesis
import jax
import jax.numpy as jnp
import optax
from hypothesis import strategies as st
from support import make_step

import jax_mta
from jax_mta._fuse import graph, reading
from jax_mta._fuse.plan import variants
from jax_mta._fuse.plan.partition import Setting, partition

RULES = {
    "frozen": optax.set_to_zero(),
    "adam": optax.adam(0.1, eps=1e-3),
    "momentum": optax.sgd(0.1, 0.9),
    "lamb": optax.lamb(0.1, eps=1e-3),
    **{f"power {n}": optax.stateless_with_tree_map(lambda g, _, n=n: g**n) for n in range(2, 22)},
}
LEAF = st.tuples(
    st.sampled_from([(0,), (3, 0), (), (2,), (5, 7)]),
    st.sampled_from([jnp.float32, jnp.bfloat16]),
    st.sampled_from(list(RULES)[:4]) | st.sampled_from(list(RULES)),
)


def groups_of(tx, params):
    """Each group, with the numbers of the parameters that its members work on."""
    step = jax.make_jaxpr(make_step(jax_mta.fuse(tx)))(
        params, jax.eval_shape(tx.init, params), params
    )
    eqn = next((eqn for eqn in step.eqns if eqn.primitive.name == "jax_mta_fused"), None)
    if eqn is None:  # Frozen scalars alone need no program.
        return
    whole = eqn.params["call"]
    program, needed = whole.pruned([var in step.jaxpr.outvars for var in eqn.outvars])
    operands = [var for var, keep in zip(eqn.invars, needed, strict=True) if keep]
    reader, results = reading.read(program.jaxpr)
    built, inputs = reader.graph, reader.inputs
    graph.merge_totals(results)
    plan = partition(
        results, dict(zip(inputs, program.inputs, strict=True)), program.outputs, Setting()
    )
    leaves = dict(zip(inputs, map(step.jaxpr.invars.index, operands), strict=True))
    for group in variants.group_passes(built, plan.passes):
        regions = (member.pass_.region.nodes for member in group.members)
        yield group, [min(leaves[n] for n in nodes if n in leaves) for nodes in regions]


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(LEAF, min_size=1, max_size=12))
@hypothesis.example([((4,), jnp.float32, name) for name in RULES])
@hypothesis.example([((), jnp.float32, "frozen")])
@hypothesis.example([((4,), jnp.float32, "frozen"), ((0,), jnp.float32, "adam")])
def test_no_group_is_empty_and_no_frozen_or_empty_leaf_is_in_one(leaves):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, _ in leaves]
    labels = [label for *_, label in leaves]
    tx = optax.partition({label: RULES[label] for label in labels}, labels)
    busy = {i for i, leaf in enumerate(params) if leaf.size > 1 and labels[i] != "frozen"}

    groups = list(groups_of(tx, params))
    assert {leaf for _, members in groups for leaf in members} == busy
    for stage in {group.stage for group, _ in groups}:
        alike = [group.members for group, _ in groups if group.stage == stage]
        assert all(
            m.pass_.reads and (m.pass_.writes or m.pass_.reductions) for ms in alike for m in ms
        )
        # They share a kernel as far as one kernel goes.
        counts = [len({member.variant for member in members}) for members in alike]
        assert all(counts) and max(counts) <= variants.MAX_VARIANTS_PER_KERNEL
        assert len(counts) == -(-sum(counts) // variants.MAX_VARIANTS_PER_KERNEL)


def test_results_are_written_in_the_stage_that_moves_the_fewest_bytes():
    def passes(tx):
        groups = groups_of(tx, [jax.ShapeDtypeStruct((8,), jnp.float32)])
        passes = [member.pass_ for group, _ in groups for member in group.members]
        return [(len(pass_.reads), len(pass_.writes)) for pass_ in passes]

    assert passes(optax.lamb(0.1)) == [(4, 2), (3, 1)]
    # The trace could be written in the first pass, but the second would have to read it again.
    norm_of_param = optax.scale_by_param_block_norm()
    assert passes(optax.chain(optax.trace(0.9), norm_of_param)) == [(1, 0), (3, 2)]
