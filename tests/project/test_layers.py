"""Each layer imports only those before it, and four modules know TensorFlow's private names."""

import ast
import collections
import re

import pytest

import multigpu_tf as mg
from tests.doc_examples import ROOT

PACKAGE = ROOT / "multigpu_tf"
LAYERS = [
    {"_checks"},
    {"_tf"},
    {"_reduce"},
    {"_data"},
    {"_compile"},
    {"_model"},
    {"_keras"},
    {"_train"},
    {"distributed"},
    {"_session"},
    {"__main__"},
]
PROGRAMS = {"benchmark", "examples"}
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]
CORE = [path for path in SOURCES if path.relative_to(PACKAGE).parts[0][0] == "_"]
COMPAT = [PACKAGE / f"_tf/{name}.py" for name in ("compat", "functions", "routing", "sessions")]
NAMED_TUPLE = {"_asdict", "_fields", "_replace"}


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
    if path not in COMPAT:
        assert not [n for n in names if n.startswith(("tensorflow.python", "tensorflow.core"))]


def nodes(path, kind):
    return [n for n in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(n, kind)]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def foreign_private_names(path):
    """The private attributes and names that a file uses, but does not define."""
    attributes = [node for node in nodes(path, ast.Attribute) if is_private(node.attr)]
    own = {node.attr for node in attributes if getattr(node.value, "id", None) == "self"}
    own |= {node.name for node in nodes(path, ast.FunctionDef)}
    found = {node.attr for node in attributes} - own - NAMED_TUPLE - {"_exit"}
    for name in imports(path):
        target = ROOT.joinpath(*name.split("."))
        is_module = target.is_dir() or target.with_suffix(".py").exists()
        if is_private(target.name) and name.startswith("multigpu_tf") and not is_module:
            found.add(name)
    return found


def test_no_module_uses_anothers_private_attributes():
    found = {path.name: foreign_private_names(path) for path in SOURCES if path not in COMPAT}
    assert {name: names for name, names in found.items() if names} == {}


def test_the_check_of_private_attributes_can_fail(tmp_path):
    (tmp_path / "bad.py").write_text("from multigpu_tf._checks import _x\nself._a = feed._b\n")
    assert foreign_private_names(tmp_path / "bad.py") == {"_b", "multigpu_tf._checks._x"}


def users(pattern, paths=CORE):
    texts = {path: path.read_text(encoding="utf-8") for path in paths}
    return {
        path.relative_to(PACKAGE).as_posix() for path in paths if re.search(pattern, texts[path])
    }


def test_one_module_edits_finished_ops():
    assert users(r"compat\.set_(input|control_inputs|attr|device)\b", SOURCES) == {"_tf/edits.py"}


def test_only_peers_ask_whether_there_is_a_group():
    assert users(r"group is (not )?None|if (not )?(self\._)?group:|group: Any|size [>=]=? 1") == {
        "_reduce/peers.py"
    }


def test_no_op_is_recognised_by_its_name():
    assert users(r"""["'] in \w+(\.op)?\.name\b|\.name\.(starts|ends)with""", SOURCES) == set()


def test_the_step_runs_nothing_and_the_run_builds_nothing():
    def folder(name):
        return sorted((PACKAGE / name).glob("*.py"))

    assert users(r"\.run\(|\bSession\b[^.]", folder("_train/step")) == set()
    # Of TensorFlow's functions, these few build no op.
    harmless = (
        r"errors\.|io\.|train\.\w*checkpoint|Event|Summary|RunMeta|TensorShape|as_dtype|make_"
    )
    building = rf"\btf\.(?!{harmless})[\w.]+\("
    assert users(building, folder("_train/run") + folder("_train/saving")) == set()


def test_no_folder_has_more_than_20_files():
    sizes = collections.Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {name: size for name, size in sizes.items() if size > 20} == {}
