"""Rewrites a step's jaxpr when JAX is about to lower it. It is one of two files with private names.

By then all transformations, caches and references lie behind, and the platform and the donated
arguments are known. If the hook cannot be set or fails, our calls find that no program is around
them, warn, and run their references. No value depends on it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jax_mta._base import reporting
from jax_mta._fuse import accounting
from jax_mta._fuse.marks import Mark
from jax_mta._fuse.program import program_p
from jax_mta._fuse.steps import differences, donation, equations, rewriting, shards
from jax_mta._fuse.steps.scope import Argument, Scope
from jax_mta._ir import jaxprs
from jax_mta._launch import primitive, targets
from jax_mta._launch.dataflow.ownership import Owner
from jax_mta._native import hosts
from jax_mta._native.backends import BACKENDS, GENERATED, export_checks

_OPTIONS = (
    *("arg_names", "backend", "donated_args", "input_output_aliases", "lowering_parameters"),
    *("num_const_args", "num_partitions", "platforms"),
)

_lowerings = 0


def install() -> None:
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from jax._src.interpreters import mlir

        original = mlir.lower_jaxpr_to_module
        inspect.signature(original).bind_partial("name", "jaxpr", **dict.fromkeys(_OPTIONS))
        mlir.lower_jaxpr_to_module = functools.wraps(original)(functools.partial(_lower, original))
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src import checkify

        for each in primitive.PRIMITIVES:
            checkify.error_checks[each] = functools.partial(checkify.nan_error_check, each)
    jax.export.export = _telling_its_checks(jax.export.export)


def check() -> None:
    """Warns if the hook does not run. Code that only leaves marks would not notice that."""
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src import xla_bridge

        if not xla_bridge.backends_are_initialized():  # A trial must not be what starts them.
            return
    if not _is_called():
        primitive.warn_of_the_reference(primitive.UNSEEN)


@functools.cache
def _is_called() -> bool:
    if not _lowerings:
        with reporting.recording(None):
            jax.jit(lambda: np.int32(0)).lower()
    return _lowerings > 0


@reporting.lowering_a_program()
def _lower(original: Callable[..., Any], name: str, closed: ClosedJaxpr, **options: Any) -> Any:
    global _lowerings
    _lowerings += 1
    new, aliases, problem = closed, dict[int, int](), None
    with _failing_safe():
        content = equations.content_of(jaxpr := jaxprs.unclosed(closed))
        if Mark.UPDATE in content.marks:
            problem = differences.problem(jaxpr, closed.consts)
        problem = problem or (shards.problem(jaxpr) if content.needs_whole_matrices else None)
        new, aliases = _rewritten(closed, options)
    if problem:
        raise ValueError(problem)
    result = original(name, new, **options)
    if aliases and options.get("num_partitions", 1) == 1:
        with _failing_safe():
            donation.pair_anew(result.module, jaxprs.unclosed(closed), aliases)
    return result


@contextlib.contextmanager
def _failing_safe() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reporting.logger.debug("the step is lowered as it is", exc_info=True)
        primitive.warn_of_the_reference(f"jax_mta cannot follow this step ({error!r:.300})")


def _rewritten(closed: ClosedJaxpr, options: dict[str, Any]) -> tuple[ClosedJaxpr, dict[int, int]]:
    jaxpr, record = jaxprs.unclosed(closed), reporting.record()
    content = equations.content_of(jaxpr)
    # With jax_partitioning, each operation has become a shard_map of its own.
    if not (content.is_ours or record) or _is_partitioned_by_jax(closed):
        return closed, {}
    scope = _scope(closed, options)
    with jax.enable_x64(True) if jaxprs.needs_x64(jaxpr) else contextlib.nullcontext():
        if record and not content.has_optimizer and not content.marks:
            decorated, _ = rewriting.rewrite(scope._replace(mark=Mark.STEP))
            for eqn in (x for x in jaxprs.all_eqns(decorated) if x.primitive is program_p):
                accounting.report_unmarked(record, *map(eqn.params["program"].work, ({}, None)))
        new, aliases = rewriting.rewrite(scope)
    if new is jaxpr:
        return closed, {}
    rewritten: Any = new if closed is jaxpr else closed.replace(jaxpr=new)
    if options.get("num_const_args"):
        _check_constants(jaxpr, new)
    by_jax = donation.in_order(jaxpr, _by_argument(jaxpr, options, "donated_args"))
    free = {i for i, var in enumerate(jaxpr.invars) if scope.arguments[var].owner is Owner.DONATED}
    pairs = {i: x for i, x in aliases.items() if x in free and i not in scope.partners}
    return rewritten, {} if pairs.items() <= by_jax.items() else pairs


def _is_partitioned_by_jax(closed: ClosedJaxpr) -> bool:
    is_on = jax.config.values.get("jax_partitioning", False)
    if is_off_limits := is_on and any(x.sharding.mesh.explicit_axes for x in closed.in_avals):
        reporting.note_reference(GENERATED, [reporting.Name("fuse")], "jax_partitioning is on")
    return bool(is_off_limits)


def _by_argument(jaxpr: Jaxpr, options: dict[str, Any], name: str) -> list[Any]:
    """Any constants come first in such an option."""
    values = options.get(name) or [None] * len(jaxpr.invars)
    return list(values[len(values) - len(jaxpr.invars) :])


def _scope(closed: ClosedJaxpr, options: dict[str, Any]) -> Scope:
    jaxpr = jaxprs.unclosed(closed)

    donated, names = (_by_argument(jaxpr, options, x) for x in ("donated_args", "arg_names"))
    # A reference is written back to its own buffer.
    references = _by_argument(jaxpr, options, "input_output_aliases")
    partners = {result: index for index, result in enumerate(references) if result is not None}
    types = set(map(donation.type_of, jaxpr.outvars))
    usable = {i for i, x in enumerate(jaxpr.invars) if donated[i] and donation.type_of(x) in types}
    if options.get("num_partitions", 1) > 1:  # Then the pairs are XLA's to make.
        partners = donation.in_order(jaxpr, donated) | partners
        usable = set()
    usable.update(partners.values())

    arguments = dict.fromkeys(jaxpr.constvars, Argument())
    for index, var in enumerate(jaxpr.invars):
        owner = Owner.DONATED if index in usable else Owner.NEEDED if donated[index] else Owner.KEPT
        arguments[var] = Argument(names[index] or "", owner)
    problem = functools.cache(lambda: _compiler_problem(options))
    scope = Scope(jaxpr, arguments, problem, {i: jaxpr.invars[x] for i, x in partners.items()})
    return scope._replace(is_on_a_mesh=options.get("num_partitions", 1) > 1)


def _compiler_problem(options: dict[str, Any]) -> str | None:
    platform, *others = options["platforms"]
    if others or platform not in BACKENDS or not BACKENDS[platform].module:
        return "there are no kernels for the platform"
    is_exported = options["lowering_parameters"].for_export
    machine = targets.Machine(BACKENDS[platform], options["backend"], is_exported)
    return hosts.switched_off(is_generated=True) or targets.compiler_problem(
        machine, is_on_several_devices=options.get("num_partitions", 1) > 1
    )


def _check_constants(old: Any, new: Any) -> None:
    """JAX has already listed the constants that it passes as arguments, in the jaxpr's order."""
    from jax._src.core import jaxpr_const_args

    before, after = ([id(array) for array, _ in jaxpr_const_args(each)] for each in (old, new))
    if before != after:
        raise NotImplementedError("its constants are passed as arguments, and would be reordered")


def _telling_its_checks(export: Callable[..., Any]) -> Callable[..., Any]:
    """No lowering is told the `disabled_checks`, and without ours JAX would refuse the kernels."""

    @functools.wraps(export)
    def telling(*args: Any, **options: Any) -> Any:
        exporter = export(*args, **options)
        if not set(export_checks()) <= set(options.get("disabled_checks", ())):
            return exporter

        def with_checks(*args: Any, **kwargs: Any) -> Any:
            with primitive.export_has_our_checks(True):
                return exporter(*args, **kwargs)

        return with_checks

    return telling
