"""Each layer imports only those before it, and one module knows TensorFlow's private names."""

import ast

import pytest

import multigpu_tf as mg
from tests.doc_examples import ROOT

PACKAGE = ROOT / "multigpu_tf"
LAYERS = [
    {"_checks", "_casts", "_columns", "_batches"},
    {"_graph", "_devices"},
    {"_variables"},
    {"_merging"},
    {"_feeds"},
    {"_towers"},
    {"_step"},
    {"_run"},
    {"distributed"},
]
PROGRAMS = {"benchmark", "examples"}
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = [*parents, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports(path):
    part = path.relative_to(PACKAGE).with_suffix("").parts[0]
    names = list(imports(path))
    ours = {name.split(".")[1] for name in names if name.startswith("multigpu_tf.")}
    if part in PROGRAMS:
        assert ours <= {part, "distributed", *mg.__all__}
        assert not [name for name in names if name.startswith("multigpu_tf.distributed._")]
    else:
        depth = next(index for index, layer in enumerate(LAYERS) if part in layer)
        assert ours <= set().union(*LAYERS[: depth + 1])
    if path != PACKAGE / "_graph/compat.py":
        assert not [n for n in names if n.startswith(("tensorflow.python", "tensorflow.core"))]
