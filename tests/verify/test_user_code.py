"""`FILE.py:NAME` and `MODULE:NAME`, as the checker and the studies read them."""

import os.path
import sys

import pytest

from normjax._user_code import NotFoundError, find


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_a_file_runs_once_for_each_content(folder):
    (folder / "mine.py").write_text("class Model:\n    size = 1")
    assert find("mine.py:Model").value is find(f"{folder}/mine.py:Model").value
    (folder / "mine.py").write_text("class Model:\n    size = 2")
    assert find("mine.py:Model.size").value == 2


def test_a_file_imports_its_neighbours_at_once_and_later(folder):
    (folder / "early_neighbour.py").write_text("value = 1")
    (folder / "late_neighbour.py").write_text("value = 2")
    source = "from early_neighbour import value\nlate = lambda: __import__('late_neighbour').value"
    (folder / "mine.py").write_text(source, encoding="utf-8-sig")
    assert (find("mine.py:value").value, find("mine.py:late").value()) == (1, 2)
    assert sys.path[0] != str(folder)


def test_a_module():
    assert find("os.path:join") == (os.path.join, os.path)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("mine.py", "must be .FILE.py:NAME."),
        ("mine.py:", "must be .FILE.py:NAME."),
        ("folder/mine:build", "must be .FILE.py:NAME."),
        ("absent.py:build", "there is no file absent.py"),
        ("absent.models:build", "there is no module absent.models"),
        ("mine.py:built", r"mine.py has no built. It has: build\."),
    ],
)
def test_what_is_not_there(folder, target, message):
    (folder / "mine.py").write_text("def build(): pass")
    with pytest.raises(NotFoundError, match=message):
        find(target)


@pytest.mark.parametrize("target", ["needy.py:build", "needy:build"])
def test_the_code_s_own_errors_are_passed_on(folder, target):
    sys.path.append(str(folder))
    (folder / "needy.py").write_text("import something_absent")
    with pytest.raises(ModuleNotFoundError, match="something_absent"):
        find(target)
