"""Imports run down the layers of docs/architecture.md, and never in a circle."""

import ast
import graphlib
from pathlib import Path

import warmpix

LAYERS = [
    "errors spelling native",
    "settings core",
    "device",
    "cache ops",
    "pipeline sources",
    "frontends codecs",
    "api",
    "engine client",
    "__init__",
    "service sglang torch",
    "cluster",
    "cli",
    "__main__",
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
ROOT = Path(warmpix.__file__).parent
MODULES = {
    ".".join(("warmpix", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path
    for path in ROOT.rglob("*.py")
}


def imports_of(path):
    """Lists the package's modules that a file imports, in functions and for type checks too."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names += [name if name in MODULES else node.module for name in members]
    return set(names) & MODULES.keys()


IMPORTS = {module: imports_of(path) for module, path in MODULES.items()}


def layer_of(module):
    return f"{module}.__init__".split(".")[1]


def test_no_import_runs_upward_or_across():
    assert [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        if layer_of(other) != layer_of(module)
        and HEIGHTS[layer_of(other)] >= HEIGHTS[layer_of(module)]
    ] == []


def test_no_imports_form_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)
