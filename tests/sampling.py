"""Leaves a sample of a long list of cases in `make test`. `make test-slow` runs the others."""

import pytest


def slow(*values, **options):
    """A case for `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def sample(cases, kept):
    """Cases of one value each, of which all but those in `kept` are slow."""
    assert set(kept) <= set(cases)
    return [case if case in kept else slow(case) for case in cases]
