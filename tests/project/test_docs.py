"""Runs the examples in the README, the guides and the docstrings."""

import ast
import doctest
import inspect
import os
import re

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf import distributed
from tests.doc_examples import ROOT, code_blocks
from tests.support import GPUS, assert_same_weights, v1

PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]
SOURCES = sorted((ROOT / "multigpu_tf").rglob("*.py"))
needs_two_towers = pytest.mark.skipif(GPUS == 1, reason="the examples ask for two devices")


def run_page(page):
    """The names that each block leaves. Blocks share names, and each has a new graph."""
    names, results = {}, []
    for code in code_blocks(page):
        with v1.Graph().as_default():
            exec(compile(code, page, "exec"), names)
        results.append(dict(names))
    return results


PUBLIC = {name: getattr(package, name) for package in (mg, distributed) for name in package.__all__}
# The example that serves a name without one of its own.
SERVED_BY = {
    "First": "Sum",
    "History": "Trainer",
    "Max": "Sum",
    "Min": "Sum",
    "Plan": "plan",
    "ResidentFeed": "StagedFeed",
    "current": "Group",
    "get_weights": "set_weights",
}
NEED_SEVERAL_PROCESSES = {"GroupError", "launch"}


@needs_two_towers
@pytest.mark.parametrize("name", sorted(set(PUBLIC) - set(SERVED_BY) - NEED_SEVERAL_PROCESSES))
def test_docstring_example(name, monkeypatch):
    for variable in list(os.environ):
        if re.match("TF_CONFIG|RANK|WORLD_SIZE|OMPI_|PMI_|SLURM_", variable):
            monkeypatch.delenv(variable)  # `join` must find no job to join.
    text = inspect.getdoc(PUBLIC[name])
    assert ">>>" in text
    text = "\n\n".join([mg.__doc__, distributed.__doc__, text])
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    with v1.Graph().as_default():
        outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, clear_globs=False)
    test.globs["sess"].close()
    assert not outcome.failed


def test_no_example_is_left_out():
    in_source = sum(path.read_text(encoding="utf-8").count(">>> ") for path in SOURCES)
    tested = [mg, distributed, *(PUBLIC[name] for name in set(PUBLIC) - set(SERVED_BY))]
    assert in_source == sum(each.__doc__.count(">>> ") for each in tested)


def message_texts():
    """The string literals of the source, less the docstrings."""
    for path in SOURCES:
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if type(node).__name__ in ("Str", "Constant") and node not in docstrings:
                yield str(ast.literal_eval(node))


def test_troubleshooting_quotes_messages_that_exist():
    page = (ROOT / "docs/troubleshooting.rst").read_text(encoding="utf-8")
    terms = re.findall(r"^(``.+``)\n    \S", page, re.M)
    quotes = [quote for term in terms for quote in re.findall("``(.+?)``", term)]
    assert len(terms) == len(re.findall(r"^``.*\n    \S", page, re.M)) > 10
    source = "\n".join(message_texts())
    assert [part for quote in quotes for part in quote.split(" ... ") if part not in source] == []


@needs_two_towers
def test_both_ways_in_the_readme_find_the_same_weights():
    own_loop, trainer = run_page("README.rst")
    assert trainer["weights"] is not own_loop["weights"]
    for names in (own_loop, trainer):
        np.testing.assert_allclose(names["weights"]["w"], [1, -2, 3], atol=0.01)


@needs_two_towers
def test_the_guide():
    names = run_page("docs/guide.rst")[-1]
    with v1.Graph().as_default(), v1.Session() as sess:
        x, y = v1.placeholder(v1.float64, [None, 3]), v1.placeholder(v1.float64, [None])
        step = v1.train.AdamOptimizer(0.01).minimize(names["model"](x, y))
        sess.run(v1.global_variables_initializer())
        for start in list(range(0, 1000, 128)) * 3:
            rows = {name: column[start : start + 128] for name, column in names["data"].items()}
            sess.run(step, {x: rows["x"], y: rows["y"]})
        on_one_device = mg.get_weights(sess)
    for ported in ("unchanged", "with_towers", "averaged"):
        assert_same_weights(names[ported], on_one_device)
    assert names["report"].share == 1 and names["report"].exchanges
    assert names["result"] == {"tokens": 4, "loss": 2}


@needs_two_towers
def test_inputs_state_and_metrics():
    names = run_page("docs/inputs.rst")[-1]
    assert names["history"]["auc"][-1] > 0.99 and names["chances"][0] > 0.5 > names["chances"][1]
    assert names["sums"].tolist() == [1, 10, 3, 30, 6]


@needs_two_towers
def test_long_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, again = (run_page("docs/training.rst")[-1]["history"] for _ in range(2))
    assert first.steps > 0 and again.steps == 0 and again == first
    assert first.path.startswith("the loop")


def test_the_reference_covers_every_name():
    text = (ROOT / "docs/api.rst").read_text(encoding="utf-8")
    assert [name for name in PUBLIC if f"``{name}``" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_are_well_formed_and_their_links_resolve(page):
    core = pytest.importorskip("docutils.core")
    text = page.read_text(encoding="utf-8")
    core.publish_doctree(text, settings_overrides={"halt_level": 2, "syntax_highlight": "none"})
    for link in re.findall(r"<([\w./-]+)(?:#[\w-]+)?>`_|image:: (\S+)", text):
        assert (page.parent / "".join(link)).exists()
    for target, anchor in re.findall(r"<([\w./-]*)#([\w-]+)>`_", text):
        linked = (page.parent / target if target else page).read_text(encoding="utf-8")
        titles = re.findall(r"^(.+)\n[-=~]{3,}$", linked, re.M)
        assert anchor in [re.sub(r"\W+", "-", title.lower()).strip("-") for title in titles]
