"""Tells whether our built-in calls are better read by their references, and fused anew."""

from collections.abc import Sequence

from jax_mta._fuse.graph import Node, ancestors
from jax_mta._launch.elementwise import ElementwiseCall
from jax_mta._launch.primitive import multi_tensor_p


def has_work_to_join(outputs: Sequence[Node]) -> bool:
    """Takes a graph in which those calls are opaque.

    An optimizer with its clip, its guard and its accumulator already takes the fewest passes. Any
    other work on the leaves could join one of them.
    """
    nodes = ancestors(outputs)
    calls = {node: node.detail.params["call"] for node in nodes if _is_our_call(node)}
    leaves = {node for node in nodes if node.shape and node.op == "input"}
    leaves |= {node for node in nodes if is_leaf_result(node)}
    for node in nodes:
        is_cond = node.op == "opaque" and node.detail.primitive.name == "cond"
        if (node.is_elementwise or node.op == "reduce" or is_cond) and leaves & set(node.args):
            return True

    gradients, updates, others = set[Node](), set[Node | None](), []
    results = {(node.args[0], node.detail): node for node in nodes if node.op == "result"}
    for node, call in calls.items():
        if not isinstance(call, ElementwiseCall) or call.op.gradient is None:
            others.append(node)
            continue
        leaf_arrays = call.split_operands(node.args)[1]
        gradients.update(arrays[call.op.gradient] for arrays in leaf_arrays)
        numbers = call.split_results(range(len(node.detail.outvars)))
        updates.update(results.get((node, own[0])) for own in numbers if call.is_step)
    if any(arg in updates for node in calls for arg in node.args):
        return True
    return bool(gradients) and any(
        isinstance(calls[node], ElementwiseCall) or not gradients.issuperset(node.args)
        for node in others
    )


def _is_our_call(node: Node) -> bool:
    return node.op == "opaque" and node.detail.primitive is multi_tensor_p


def is_leaf_result(node: Node) -> bool:
    """As against the sums that a call takes, which are its last result."""
    if node.op != "result" or not node.shape or not _is_our_call(node.args[0]):
        return False
    eqn = node.args[0].detail
    return not (getattr(eqn.params["call"], "norms", True) and node.detail == len(eqn.outvars) - 1)
