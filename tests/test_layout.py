"""The rules of the source tree that no linter checks. The layers of its packages are in pyproject.toml."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import shardwright

ROOT = Path(shardwright.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
}


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_modules_import_each_other_in_a_circle():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in imported_by(tree)} & MODULES.keys()
        for module, tree in MODULES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 100


def test_only_one_module_names_pytorchs_private_api():
    def names_in(tree):
        return [*imported_by(tree), *(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))]

    private = re.compile(r"torch(?!\.ops\b)(\.\w+)*\._[a-zA-Z][\w.]*")
    users = {module for module, tree in MODULES.items() if any(map(private.fullmatch, names_in(tree)))}
    assert users == {"shardwright.torch_internals"}


def test_no_two_public_classes_share_a_name():
    classes = Counter(node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in classes.items() if count > 1 and not name.startswith("_")] == []
