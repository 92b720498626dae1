import os

from diffloom.io import artifacts


def use(key, built):
    def build(folder):
        built.append(key)
        (folder / "graph").write_bytes(key.encode() * 1000)

    with artifacts.entry(key, build) as folder:
        return folder / "graph"


def test_an_entry_is_built_once_and_again_if_damaged():
    built = []
    use("a", built)
    use("a", built).write_bytes(b"b" * 1000)
    assert use("a", built).read_bytes() == b"a" * 1000
    assert built == ["a", "a"]


def test_the_least_recently_used_entry_makes_room(monkeypatch):
    monkeypatch.setenv("DIFFLOOM_COMPILED_LIMIT", "2.5kB")
    for age, key in enumerate("ab"):
        os.utime(use(key, []).parent, (age, age))
    use("a", [])
    use("c", [])
    assert {path.name for path in artifacts.folder().glob("?")} == {"a", "c"}
