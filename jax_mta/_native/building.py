"""Compiles a functor's source to the code that a custom call carries."""

import functools
import hashlib
import os
import pathlib
import re
import time

from jax_mta._base import reporting
from jax_mta._native import cache
from jax_mta._native.backends import BACKENDS
from jax_mta._native.compilers import Compiler, CompilerError


def build(compiler: Compiler, functor: str, *, large: bool) -> dict[str, str | bytes]:
    """`functor` defines mta::GeneratedOp and mta::Math. Returns the attributes with its code."""
    entries = {"4k": "kSmallArgBytes"} | ({"32k": "kLargeArgBytes"} if large else {})
    source = _prelude(compiler.skeleton) + functor
    for size, constant in entries.items():
        arguments = f"jax_mta_generated_{size}, mta::GeneratedOp, mta::Math, mta::{constant}"
        source += f"MTA_ENTRY_POINT({arguments})\n"
    digest = hashlib.sha256(os.fsencode(f"{compiler.identity}\0{source}")).hexdigest()

    def load_problem(code: bytes) -> str:
        cpu = BACKENDS["cpu"].native
        return cpu.code_problem(digest, compiler.target, code) if compiler.is_for_the_host else ""

    def compile_source() -> bytes:
        start = time.perf_counter()
        code = compiler.compile(source)
        # A GPU's compiler is a library, but CXX may be any program, and make anything.
        if problem := load_problem(code):
            raise CompilerError(f"the C++ compiler's output is of no use: {problem}. Check CXX")
        seconds = time.perf_counter() - start
        reporting.logger.info("generated: compiled for %s in %.2f s", compiler.target, seconds)
        return code

    code = cache.cached(digest, compile_source)
    if problem := load_problem(code):  # It may have been compiled under other limits.
        raise CompilerError(problem)
    return {"digest": digest, "target": compiler.target, "code": code}


@functools.cache
def _prelude(skeleton: str) -> str:
    """The headers in one text, so that a change to any of them changes the digest."""
    folder = pathlib.Path(str(BACKENDS["cpu"].native.__file__)).with_name("include")
    seen = set()

    def expand(header: str) -> str:
        if header in seen:
            return ""
        seen.add(header)
        text = (folder / header).read_text().replace("#pragma once\n", "")
        return re.sub(r'^#include "(.*)"$', lambda match: expand(match[1]), text, flags=re.M)

    return "#define MTA_GENERATED\n" + expand(skeleton) + expand("core/generated.h")
