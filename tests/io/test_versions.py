import pytest

from diffloom.errors import InputError
from diffloom.io.manifests import DamagedManifestError, read_manifest, write_manifest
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


def test_a_manifest_is_checked_as_stored_and_then_migrated(tmp_path):
    path = tmp_path / "manifest.json"
    write_manifest(path, StoredFormat(), {"name": "fox"})
    assert read_manifest(path, FORMAT) == {"version": 3, "name": "fox", "steps": [1, 2]}
    path.write_text(path.read_text().replace("fox", "owl"))
    with pytest.raises(DamagedManifestError, match="changed or damaged"):
        read_manifest(path, FORMAT)
