"""`normjax info` says when JAX or Flax is newer than those tested."""

from pathlib import Path

import pytest

from normjax import _info, cli


@pytest.mark.parametrize(
    ("package", "installed", "is_newer"),
    [
        ("jax", "0.9.2", False),  # later than 0.12 as text
        ("jax", "0.12.1", False),
        ("jax", "0.12.1.dev20260101", False),
        ("jax", "0.12.10", True),
        ("jax", "1.0", True),
        ("flax", "0.12.8", False),
        ("flax", "0.13.0rc1", True),
        ("flax", "(not installed)", False),
    ],
)
def test_a_newer_version_is_pointed_out(package, installed, is_newer, monkeypatch, capsys):
    monkeypatch.setattr(_info, "NEWEST_TESTED", {"jax": "0.12.1", "flax": "0.12.12"})
    monkeypatch.setattr(_info, "version", lambda name: installed if name == package else "0.1.0")
    assert cli.main(["info"]) == 0
    marked = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "newer" in line]
    assert marked == ([package] if is_newer else [])


def test_the_readme_names_the_same_versions():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    for version in _info.NEWEST_TESTED.values():
        assert f" to {version}" in readme
