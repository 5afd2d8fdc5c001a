import json
import re
import statistics
import subprocess
import sys

import pytest

from multigpu_tf.benchmark import _flags, _lineup
from multigpu_tf.benchmark.__main__ import main
from tests.doc_examples import ROOT

BRIEFLY = ["--rounds", "3", "--seconds", "0.01"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "3")


def run(*flags, status=0):
    assert main([*flags, "--json", "results.json"]) == status
    with open("results.json") as file:
        results = json.load(file)
    assert results["version"] == 1
    return results


def test_the_default_run_times_three_runners_and_traces_every_tower(tmp_path, capsys):
    results = run(*BRIEFLY)
    printed = capsys.readouterr().out
    assert [(row["model"], row["towers"]) for row in results["rows"]] == [
        ("policy", 1),
        ("policy", 2),
    ]
    for row in results["rows"]:
        assert [runner["name"] for runner in row["runners"]] == ["staged", "resident", "feed_dict"]
        assert len(row["trace"]["tower_us"]) == row["towers"]
        assert row["limit"] * row["flops_per_example"] == pytest.approx(
            results["machine"]["matmul_flops"]
        )
        for runner in row["runners"]:
            assert len(runner["rounds"]) == 3
            assert runner["loss_after"] < runner["loss_before"]
            assert f"{statistics.median(runner['rounds']):,.0f}" in printed
    one, two = (row["trace"] for row in results["rows"])
    assert two["bytes"] > one["bytes"]
    assert "2 towers were" in printed

    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    lanes = {
        event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"
    }
    busy = " ".join({lanes[event["pid"]] for event in events if event["ph"] == "X"})
    assert "PU:0" in busy and "PU:1" in busy

    assert run("--explain", "timeline.json")["trace"] == two
    assert two["slowest"][0]["name"] in capsys.readouterr().out


def test_other_models_and_shapes_with_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    shape = ["--model", "mlp,cnn", "--devices", "3", "--width", "4", "--batch-size", "50"]
    runners = ["--feed", "staged", "--method", "add_n", "--threads", "default"]
    results = run(*shape, *runners, *BRIEFLY, "--plot", "plot.svg", "--timeline", "step.json")
    assert [
        (row["model"], row["towers"], row["width"], row["batch_size"]) for row in results["rows"]
    ] == [("mlp", 3, 4, 50), ("cnn", 3, 4, 50)]
    staged, feed_dict = results["rows"][0]["runners"]
    assert (staged["setup"], feed_dict["setup"]) == (
        {"method": "add_n", "threads": None},
        {"threads": [0, 0]},
    )
    picture = (tmp_path / "plot.svg").read_text()
    assert all(word in picture for word in ("mlp", "cnn", "staged", "feed_dict"))
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "plot.svg", "step.json"}


def test_peers_end_in_a_verdict_and_a_skipped_one_is_no_failure(capsys):
    small = ["--devices", "3", "--width", "4", "--feed", "resident", "--threads", "default"]
    (row,) = run("--peers", *small, *BRIEFLY)["rows"]
    assert {runner["name"]: runner["status"] for runner in row["runners"]} == {
        "resident": "ok",
        "resident+jit": "ok",
        "feed_dict": "ok",
        "mirrored": "ok",
        "mirrored+xla": "ok",
        "rllib": "skipped",
    }
    printed = capsys.readouterr().out
    assert "rllib: skipped: RLlib cannot cut a batch of 128 into 3" in printed
    assert re.search(rf"policy +3 +{row['verdict']['ratio']:.2f} +resident", printed)


def test_workers_race_the_multi_worker_strategy():
    (row,) = run("--workers", "2", "--width", "4", "--threads", "default", *BRIEFLY)["rows"]
    assert (row["workers"], row["towers"]) == (2, 1)
    assert [runner["name"] for runner in row["runners"]] == [
        "resident",
        "multiworker",
        "multiworker+xla",
    ]
    assert row["verdict"]["ratio"] > 0


def test_a_failed_runner_is_named_and_sets_the_exit_status(monkeypatch, capsys):
    broken = _lineup.Entry("broken", False, "_feed_dict.FeedDictLoop", [{"threads": None}])
    monkeypatch.setattr(_lineup, "peer_entries", lambda *_: [broken])
    (row,) = run(
        "--devices", "1", "--feed", "staged", "--jit", "--threads", "default", *BRIEFLY, status=1
    )["rows"]
    assert [(runner["name"], runner["status"]) for runner in row["runners"]] == [
        ("staged", "ok"),
        ("staged+jit", "ok"),
        ("broken", "failed"),
    ]
    assert "Failed: broken on policy" in capsys.readouterr().err


def test_a_check_runs_instead_of_the_race(capsys):
    results = run("--checks", "fit-cost", "--feed", "resident", "--devices", "1")
    (line,) = results["checks"]["fit-cost"]["cases"]
    assert (line["feed"], line["towers"], line["rows"]) == ("resident", 1, 4096)
    assert f"{line['fixed_ms']:,.3f}" in capsys.readouterr().out
    assert "rows" not in results


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model policy,resnet", "'resnet' is not one of"),
        ("--devices 1,0", "1 or more, got '0'"),
        ("--devices 1,,2", "1 or more, got ''"),
        ("--seconds nan", "expected seconds"),
        ("--timeout 0", "expected seconds"),
        ("--batch-size 3 --devices 2 --workers 2", "some of 4 towers without a row"),
        ("--json missing/results.json", "no directory missing"),
        ("--timeline .", "is a directory"),
        ("--plot plot.txt", "--plot"),
        ("--checks speed", "'speed' is not one of"),
        ("--checks --peers", "--peers has no meaning with --checks"),
        ("--explain missing.json", "cannot read the timeline missing.json"),
    ],
)
def test_bad_flags_are_refused_by_name(capsys, flags, words):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert words in capsys.readouterr().err


def test_the_script_and_the_docs_list_the_same_flags():
    script = [sys.executable, str(ROOT / "scripts" / "benchmark.py"), "--help"]
    usage = subprocess.run(script, capture_output=True, text=True, check=True, timeout=100).stdout
    page = (ROOT / "docs" / "benchmark.rst").read_text()
    documented = re.findall(r"^``(--[a-z-]+)", page, re.M)
    assert set(re.findall(r"--[a-z-]+", usage)) == {"--help", *documented}
    assert all(f"``{name}``" in page for name in _flags.CHECKS)
