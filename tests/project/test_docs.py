"""Runs the examples in the README, the guides and the docstrings."""

import doctest
import re

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf import _batches
from tests.doc_examples import ROOT, code_blocks
from tests.support import GPUS, assert_same_weights, v1

PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]
needs_two_towers = pytest.mark.skipif(GPUS == 1, reason="the examples ask for two devices")


def run_page(page):
    """The names that each block leaves. Blocks share names, and each has a new graph."""
    names, results = {}, []
    for code in code_blocks(page):
        with v1.Graph().as_default():
            exec(compile(code, page, "exec"), names)
        results.append(dict(names))
    return results


def test_docstrings():
    outcome = doctest.testmod(_batches)
    assert outcome.attempted and not outcome.failed


@needs_two_towers
def test_both_ways_in_the_readme_find_the_same_weights():
    trainer, own_loop = run_page("README.rst")
    np.testing.assert_allclose(trainer["weights"]["w"], [1, -2, 3], atol=0.01)
    assert trainer["weights"] is not own_loop["weights"]
    assert_same_weights(own_loop["weights"], trainer["weights"], 1e-5)


@needs_two_towers
def test_porting_keeps_the_weights():
    names = run_page("docs/porting.rst")[-1]
    assert_same_weights(names["with_towers"], names["before"])
    assert_same_weights(names["with_trainer"], names["before"])


@needs_two_towers
def test_the_tower_rules():
    names = run_page("docs/towers.rst")[-1]
    assert names["result"]["tokens"] == 4 and names["result"]["loss"] == 2


@needs_two_towers
def test_long_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, again = (run_page("docs/training.rst")[-1]["history"] for _ in range(2))
    assert first.steps > 0 and again.steps == 0 and again == first


def test_the_reference_covers_every_name():
    text = (ROOT / "docs/api.rst").read_text(encoding="utf-8")
    assert [name for name in mg.__all__ if f"``{name}(" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_are_well_formed_and_their_links_resolve(page):
    core = pytest.importorskip("docutils.core")
    text = page.read_text(encoding="utf-8")
    core.publish_doctree(text, settings_overrides={"halt_level": 2, "syntax_highlight": "none"})
    for link in re.findall(r"<([\w./-]+)(?:#[\w-]+)?>`_|image:: (\S+)", text):
        assert (page.parent / "".join(link)).exists()
