"""Decides whether to inline the calls of built-in kernels, to fuse them with the work nearby."""

from collections.abc import Sequence

from jax_mta._fuse.graph import Node, ancestors
from jax_mta._launch.elementwise import ElementwiseCall
from jax_mta._launch.primitive import multi_tensor_p


def should_inline(outputs: Sequence[Node]) -> bool:
    """Takes the outputs of a graph in which those calls are opaque.

    One optimizer with its clip, its finiteness check and its accumulator already takes the fewest
    passes. Any other work on the leaves could join one of those passes.
    """
    nodes = ancestors(outputs)
    leaves = {node for node in nodes if (node.shape and node.op == "input") or is_leaf_result(node)}
    for node in nodes:
        is_cond = node.op == "opaque" and node.eqn.primitive.name == "cond"
        if (node.is_elementwise or node.op == "reduce" or is_cond) and leaves & set(node.args):
            return True

    # Otherwise: does a call read another's update, or do more than reduce an optimizer's gradients?
    calls = {node: node.eqn.params["call"] for node in nodes if _is_builtin_call(node)}
    gradients, updates, others = set[Node | None](), set[Node | None](), []
    results = {(node.args[0], node.detail): node for node in nodes if node.op == "result"}
    for node, call in calls.items():
        if not isinstance(call, ElementwiseCall) or call.op.gradient is None:
            others.append(node)
            continue
        gradients.update(arrays[call.op.gradient] for arrays in call.split_operands(node.args)[1])
        indices = call.split_results(range(len(node.eqn.outvars)))
        updates.update(results.get((node, own[0])) for own in indices if call.is_step)
    if any(arg in updates for node in calls for arg in node.args):
        return True
    return bool(gradients) and any(
        isinstance(calls[node], ElementwiseCall) or not gradients.issuperset(node.args)
        for node in others
    )


def _is_builtin_call(node: Node) -> bool:
    return node.op == "opaque" and node.eqn.primitive is multi_tensor_p


def is_leaf_result(node: Node) -> bool:
    """Whether it is a leaf's array from a built-in call, and not the sums that come last."""
    if node.op != "result" or not node.shape or not _is_builtin_call(node.args[0]):
        return False
    has_sums = getattr(node.eqn.params["call"], "norms", True)  # A reduction has nothing else.
    return not (has_sums and node.detail == len(node.eqn.outvars) - 1)
