"""Leaves a sample of a long list of cases in `make test`. `make test-slow` runs the others."""

import pytest


def slow(*values, **options):
    """A case for `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def sample(cases, kept):
    """Cases of one value each, of which all but those in `kept` are slow."""
    assert set(kept) <= set(cases)
    return [case if case in kept else slow(case) for case in cases]


def diagonal(rows, columns, stride=1):
    """All pairs. Of every `stride` rows one is not slow with one column, and the columns take turns."""
    return [
        (row, column) if i % stride == 0 and j == i // stride % len(columns) else slow(row, column)
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]
