"""The C++ that `make rules` writes. The optimizers' own tests show that it computes the rules."""

from typing import NamedTuple
from unittest import mock

import jax.numpy as jnp
import pytest
from support import ROOT

from jax_mta._headers.files import files
from jax_mta._ir.rule import RULES, rule


class Scalars(NamedTuple):
    rate: float


def header_of(update, **options):
    with mock.patch.dict(RULES, clear=True):
        rule("trial", Scalars, **options)(update)
        return files()["trial.h"]


def test_the_checked_in_files_are_current():
    found = {path.name: path.read_text() for path in (ROOT / "ffi/rules").iterdir()}
    assert found == files(), "run `make rules`"


def test_what_the_flags_have_in_common_is_computed_once():
    def update(s, flags, grad, param, nu):
        direction = grad / jnp.sqrt(nu)
        return s.rate * (direction + param if flags & 4 else direction), nu

    header = header_of(update, flags={"decay": 4})
    assert [header.count(part) for part in ("root(", "s.rate *", "flags & kDecay")] == [1, 1, 1]


def test_a_second_rule_of_one_name_is_refused():
    with pytest.raises(ValueError, match="has a rule lion already"):
        rule("lion", Scalars)(lambda s, flags, grad, param: (grad,))


def test_a_constant_keeps_all_of_its_digits():
    assert f"T({1 / 3!r})" in header_of(lambda s, flags, grad, param, mu: (grad * (1 / 3), mu))


@pytest.mark.parametrize(
    ("update", "flags", "cause"),
    [
        (lambda s, f, g, p, mu: (g / jnp.sum(g), mu), {}, "not an elementwise operation"),
        (lambda s, f, g, p, mu: (jnp.cumsum(g), mu), {}, "it uses cumsum"),
        (lambda s, f, g, p, mu: (g.astype(jnp.bfloat16) * mu, mu), {}, "computes in bfloat16"),
        (lambda s, f, g, p, mu: (g + jnp.finfo(g.dtype).tiny, mu), {}, "the shape or the dtype"),
        (lambda s, f, g, p, mu: (g + p if g.ndim > 1 else g, mu), {}, "the shape or the dtype"),
        (lambda s, f, g, p, mu: (g / g.size, mu), {}, "the shape or the dtype"),
        (lambda s, f, g, p, mu: (g, None), {}, "the update and each moment"),
        (lambda s, f, g, p, mu: (g, mu), {"a": 3}, "the flags 1, 2, 4 and 8"),
        (lambda s, f, g, p, mu: g, {}, "the update and each moment"),
        (lambda s, f, g, p, mu: (g + p if f & 2 else g, mu), {"a": 1}, "does not name"),
        (lambda s, f, g, p, mu: (g, mu), {"a": 16}, "the flags 1, 2, 4 and 8"),
        (lambda s, f, g, p, a, b, c, d, e: (g, a, b, c, d, e), {}, "may have 4 moments"),
    ],
)
def test_a_rule_that_cannot_be_a_kernel_is_refused(update, flags, cause):
    with pytest.raises(ValueError, match=f"the rule trial cannot be a kernel: .*{cause}"):
        header_of(update, flags=flags)
