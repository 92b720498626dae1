import pytest

from diffloom.errors import InputError
from diffloom.io.versions import StoredFormat

FORMAT = StoredFormat([lambda old: old | {"steps": [1]}, lambda old: old | {"steps": [*old["steps"], 2]}])


def test_content_passes_through_each_later_migration():
    assert FORMAT.migrate({"version": 1}, "file") == {"version": 3, "steps": [1, 2]}
    assert FORMAT.migrate({"version": 2, "steps": []}, "file") == {"version": 3, "steps": [2]}
    assert FORMAT.migrate({"version": 3, "steps": []}, "file") == {"version": 3, "steps": []}


@pytest.mark.parametrize(
    ("version", "message"), [(4, "upgrade diffloom"), *((each, "no valid") for each in (0, None, "1", True))]
)
def test_an_unknown_version_is_refused(version, message):
    with pytest.raises(InputError, match=message):
        FORMAT.migrate({"version": version}, "file")
