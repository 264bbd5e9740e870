"""Picks the cases of a `sampled` test that `make test` runs, and marks the others as long."""

import collections


def sample(cases, size=None):
    """Indices of `size` cases, or else of enough to give each parameter each of its values."""
    # Many values are not hashable.
    left = {i: {(k, repr(v)) for k, v in case.items()} for i, case in enumerate(cases)}
    unseen = set().union(*left.values())
    uses, chosen = collections.Counter(), []
    while left and (len(chosen) < size if size else unseen):
        best = max(left, key=lambda i: (len(left[i] & unseen), -sum(uses[x] for x in left[i])))
        values = left.pop(best)
        chosen.append(best)
        uses.update(values)
        unseen -= values
    return chosen


def mark_the_rest_as_long(items):
    tests = collections.defaultdict(list)
    for item in items:
        # Most machines skip a GPU's case, so it cannot stand in for another.
        if item.get_closest_marker("sampled") and not item.get_closest_marker("gpu"):
            tests[item.function].append(item)
    for cases in tests.values():
        size = cases[0].get_closest_marker("sampled").args
        chosen = sample([case.callspec.params for case in cases], *size)
        for i, case in enumerate(cases):
            if i not in chosen:
                case.add_marker("long")
