import pytest

from diffloom.families import FAMILIES


def exhaustive(*cases):
    """Cases that `make test` leaves to `make exhaustive`."""
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


def sampled(*names, among=FAMILIES):
    """In place of the `family` fixture: `make test` takes these, and `make exhaustive` the others."""
    return pytest.mark.parametrize("family", [*names, *exhaustive(*((each,) for each in among if each not in names))])
