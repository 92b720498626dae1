import pytest

from diffloom.families import FAMILIES

WITH_OWN_TESTS = "wan", "qwen21", "flux3", "anima", "ltx2"
"""Their stock pipelines are called in other ways, so they are tested in `video/` and `families/`."""
IMAGE_FAMILIES = {name: family for name, family in FAMILIES.items() if name not in WITH_OWN_TESTS}
VARIANTS = "chroma", "flux2"
"""They share most of their code with another family, so the `family` fixture leaves them to `make matrix`."""
WITH_TWO_BRANCHES = [name for name in IMAGE_FAMILIES if name != "flux2"]


def exhaustive(*cases):
    """Slow cases that `make test` leaves to `make exhaustive`. CI runs them."""
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


def matrix(*cases):
    """Further cells of a matrix whose kind of check CI makes with other cells. Only `make matrix` runs them."""
    return [pytest.param(*case, marks=pytest.mark.matrix) for case in cases]


def sampled(*names, among=IMAGE_FAMILIES, others=matrix):
    """In place of the `family` fixture: `make test` takes these families, and leaves the others."""
    return pytest.mark.parametrize("family", [*names, *others(*((each,) for each in among if each not in names))])
