"""A library's code is told from the user's by where it is installed."""

import sys
import types

import pytest

from shardwright.capture.introspection.callers import Author, author_of


@pytest.mark.parametrize(
    ("folder", "author"),
    [("site-packages", Author.LIBRARY), ("dist-packages", Author.LIBRARY), ("my-packages", Author.USER)],
)
def test_a_package_of_another_environment_is_a_library(folder, author, tmp_path, monkeypatch):
    module = types.ModuleType(f"module_in_{folder.replace('-', '_')}")
    module.__file__ = str(tmp_path / folder / f"{module.__name__}.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert author_of(module.__name__) is author
