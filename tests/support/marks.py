import pytest

from diffloom.families import FAMILIES


def exhaustive(*cases):
    """Slow cases that `make test` leaves to `make exhaustive`. CI runs them."""
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


def matrix(*cases):
    """Further cells of a matrix whose kind of check CI makes with other cells. Only `make matrix` runs them."""
    return [pytest.param(*case, marks=pytest.mark.matrix) for case in cases]


def sampled(*names, among=FAMILIES, others=matrix):
    """In place of the `family` fixture: `make test` takes these families, and leaves the others."""
    return pytest.mark.parametrize("family", [*names, *others(*((each,) for each in among if each not in names))])
