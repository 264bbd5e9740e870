"""`make test` runs each value of each parameter of a sampled test."""

import itertools

from sampling import sample

CASES = [{"a": a, "b": b, "c": [c]} for a, b, c in itertools.product(range(5), "xy", range(3))]


def test_the_fewest_cases_cover_every_value():
    chosen = [CASES[i] for i in sample(CASES)]
    assert len(chosen) == 5
    for name in "abc":
        assert {repr(case[name]) for case in chosen} == {repr(case[name]) for case in CASES}


def test_a_size_is_kept_to():
    assert len(set(sample(CASES, 2))) == 2
    assert sorted(sample(CASES, 100)) == list(range(len(CASES)))
