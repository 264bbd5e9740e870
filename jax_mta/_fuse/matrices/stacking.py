"""Replaces equal components by one call on stacks, and merges such calls."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params, new_jaxpr_eqn

from jax_mta._base import reporting
from jax_mta._fuse import accounting
from jax_mta._fuse.marks import Mark
from jax_mta._fuse.matrices import costs
from jax_mta._fuse.matrices.components import Components
from jax_mta._fuse.steps import equations
from jax_mta._fuse.steps.equations import shape_of
from jax_mta._fuse.steps.scope import Scope
from jax_mta._fuse.steps.slicing import OptimizerSlice
from jax_mta._ir import jaxprs
from jax_mta._launch.primitive import is_moved_to_host, is_our_call
from jax_mta._native.backends import MAP_MATRICES
from jax_mta._stacks import mapping, plain
from jax_mta._stacks.layout import Form, Item
from jax_mta._stacks.mapping import Leaf, Mapped

_ORTHOGONALIZE = (
    "the products in {} look like a Newton-Schulz iteration. jax_mta.orthogonalize or jax_mta.muon "
    "would do that faster still."
)


def on_stacks(scope: Scope) -> Jaxpr:
    """Gives `scope.jaxpr` itself if it has no such work."""
    jaxpr = scope.jaxpr
    if heavy := _heavy_equations(scope):
        groups = collections.defaultdict[Hashable, list[Jaxpr]](list)
        components = Components(jaxpr, heavy, functools.cache(functools.partial(_may_join, scope)))
        for level, function in components:
            groups[level, jaxprs.structural_key(function)].append(function)
        pairs = (_replacements(scope, group, components) for group in groups.values())
        if new := dict(itertools.chain(*pairs)):
            jaxpr = jaxprs.without_dead_code(jaxprs.with_replacements(jaxpr, new))
    return _with_merged_calls(jaxpr)


def _is_marked(scope: Scope, eqn: JaxprEqn, marks: Mark) -> bool:
    around = scope.mark | (Mark.UPDATE if scope.is_in_an_update else Mark.NONE)
    return bool((around | equations.mark_of(eqn)) & marks) and not equations.is_model(eqn)


def _can_be_mapped(scope: Scope, eqn: JaxprEqn) -> bool:
    content = equations.content_of(*jaxprs_in_params(eqn.params))
    return (
        _is_marked(scope, eqn, Mark.STEP | Mark.UPDATE | Mark.MAP)
        and not (content.is_ours or content.has_backward_pass or is_moved_to_host(eqn.ctx))
        and equations.has_fixed_shapes(eqn)
        and not plain.reason_against(jaxprs.build(scope.jaxpr, [], [], [eqn]))
    )


def _may_join(scope: Scope, eqn: JaxprEqn) -> bool:
    return not any(costs.products_in(eqn)) and _can_be_mapped(scope, eqn)


def _heavy_equations(scope: Scope) -> set[JaxprEqn]:
    marked = (x for x in scope.jaxpr.eqns if _is_marked(scope, x, ~Mark.NONE))
    found = [eqn for eqn in marked if any(costs.products_in(eqn)) and _can_be_mapped(scope, eqn)]
    # A loop or a branch that has no equal may hold all of the leaves. It is searched by itself.
    types = {eqn: tuple(jaxprs.avals(eqn.invars)) for eqn in found}
    counts = collections.Counter(types.values())
    heavy = {x for x in found if counts[types[x]] > 1 or not any(jaxprs_in_params(x.params))}
    if len(heavy) < 2:
        return set()
    if unsure := {eqn for eqn in heavy if not _is_marked(scope, eqn, Mark.UPDATE | Mark.MAP)}:
        optimizer = OptimizerSlice(scope)
        heavy -= unsure.difference(optimizer.eqns, optimizer.work_before(), optimizer.work_beside())
    return heavy


def _replacements(
    scope: Scope, group: Sequence[Jaxpr], components: Components
) -> Iterator[tuple[JaxprEqn, JaxprEqn]]:
    first, names = group[0], _names(scope, group)
    columns = enumerate(zip(*(each.invars for each in group), strict=True))
    own = [i for i, column in columns if len(set(map(components.meaning, column))) > 1]
    if not own or not first.outvars:
        return
    shared = [var for i, var in enumerate(first.invars) if i not in own]
    inputs = [first.invars[i] for i in own]
    function = jaxprs.build(first, [*shared, *inputs], first.outvars, first.eqns)
    taken, given = (tuple(Form.plain(shape_of(x)) for x in xs) for xs in (inputs, first.outvars))
    item = Item(0, taken, given, inputs.index(max(inputs, key=_rank_as_a_leaf)))
    call = Mapped.of(function, len(shared), [Leaf(item, name) for name in names], scope.tracked)
    heaviest = next(eqn for eqn in first.eqns if any(costs.products_in(eqn)))
    reason = costs.reason_not_to_stack(function, len(shared), is_on_a_mesh=scope.is_on_a_mesh)
    if (record := reporting.record()) and costs.is_like_newton_schulz(function):
        record.advice.append(_ORTHOGONALIZE.format(accounting.place(heaviest)))
    if reason := reason or mapping.reference_reason(call, jaxprs.avals(function.invars)):
        reporting.note_reference(MAP_MATRICES, names, reason)
        return
    new = new_jaxpr_eqn(
        [*shared, *(each.invars[i] for each in group for i in own)],
        [var for each in group for var in jaxprs.variables(each.outvars)],
        mapping.map_p,
        {"call": dataclasses.replace(call, is_found=True)},
        frozenset(),
        heaviest.source_info,
        heaviest.ctx,
    )
    yield from ((eqn, new) for each in group for eqn in each.eqns)


def _rank_as_a_leaf(var: Var) -> tuple[bool, bool, int]:
    """A square matrix may be a preconditioner, which is often replicated."""
    return costs.long_axes(var) > 1, len(set(shape_of(var))) > 1, equations.size_of(var)


def _names(scope: Scope, group: Sequence[Jaxpr]) -> list[reporting.Name]:
    """For `explain`: the nearest label or argument that each one's leaf comes from."""
    if not reporting.record():
        return [reporting.Name()] * len(group)
    producers = {var: eqn for eqn in scope.jaxpr.eqns for var in eqn.outvars}

    def name(var: Var) -> str:
        while eqn := producers.get(var):
            if "label" in eqn.params and (path := eqn.params["label"].name.path):
                return path
            if not (sources := [*jaxprs.variables(eqn.invars)]) or equations.is_model(eqn):
                return ""
            var = max(sources, key=equations.size_of)
        return scope.arguments[var].name

    leads = (
        max(jaxprs.variables(each.invars), key=_rank_as_a_leaf, default=None) for each in group
    )
    return [reporting.Name("fuse", name(var) if var else "") for var in leads]


def _with_merged_calls(jaxpr: Jaxpr) -> Jaxpr:
    """A function such as `orthogonalize` may have been called leaf by leaf."""
    calls = {x for x in jaxpr.eqns if is_our_call(x) and hasattr(x.params["call"], "kind")}
    if len(calls) < 2:
        return jaxpr
    depths: dict[Var, int] = collections.defaultdict(int)  # How many such calls come before.
    groups, of_effects = collections.defaultdict[Hashable, list[JaxprEqn]](list), 0
    for eqn in jaxpr.eqns:
        depth = max(map(depths.__getitem__, jaxprs.variables(eqn.invars)), default=0)
        if eqn.effects:
            depth = of_effects = max(depth, of_effects)
        depths |= dict.fromkeys(eqn.outvars, depth + (eqn in calls))
        if eqn in calls:
            call = eqn.params["call"]
            shared = (
                x if isinstance(x, Var) else jaxprs.value_of(x)
                for x in eqn.invars[: call.scalar_count]
            )
            groups[depth, call.kind(jaxprs.avals(eqn.invars)), eqn.ctx, *shared].append(eqn)
    new: dict[JaxprEqn, JaxprEqn] = {}
    for first, *rest in (group for group in groups.values() if group[1:]):
        call, own = first.params["call"], [first, *rest]
        leaves = tuple(leaf for eqn in own for leaf in eqn.params["call"].leaves)
        merged = first.replace(
            invars=[*first.invars, *(x for eqn in rest for x in eqn.invars[call.scalar_count :])],
            outvars=[var for eqn in own for var in eqn.outvars],
            params={"call": dataclasses.replace(call, leaves=leaves)},
        )
        new |= dict.fromkeys(own, merged)
    return jaxprs.with_replacements(jaxpr, new) if new else jaxpr
