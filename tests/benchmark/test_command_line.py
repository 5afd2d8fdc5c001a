import glob
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from unittest import mock

import pytest

from multigpu_tf.benchmark import _flags, _lineup
from multigpu_tf.benchmark.__main__ import main
from multigpu_tf.benchmark._real_scaling import usable_cores
from multigpu_tf.benchmark._simulate.hardware import PRESETS
from tests.doc_examples import ROOT

BRIEFLY = ["--rounds", "3", "--seconds", "0.01"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "3")
    with mock.patch.dict(os.environ):  # The command sets variables for its processes.
        yield


def run(*flags, status=0):
    assert main([*flags, "--json", "results.json"]) == status
    with open("results.json") as file:
        results = json.load(file)
    assert results["version"] == 1
    return results


def test_the_default_run_times_four_runners_and_traces_every_tower(tmp_path, capsys):
    results = run(*BRIEFLY)
    printed = capsys.readouterr().out
    assert [(row["model"], row["towers"]) for row in results["rows"]] == [
        ("policy", 1),
        ("policy", 2),
    ]
    for row in results["rows"]:
        assert [runner["name"] for runner in row["runners"]] == [
            "staged",
            "resident",
            "feed_dict",
            "default",
        ]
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


@pytest.mark.slow
def test_other_models_and_shapes_with_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    shape = ["--model", "mlp,cnn", "--devices", "3", "--width", "4", "--batch-size", "50"]
    runners = ["--feed", "staged", "--method", "add_n", "--threads", "default"]
    results = run(*shape, *runners, *BRIEFLY, "--plot", "plot.svg", "--timeline", "step.json")
    assert [
        (row["model"], row["towers"], row["width"], row["batch_size"]) for row in results["rows"]
    ] == [("mlp", 3, 4, 50), ("cnn", 3, 4, 50)]
    staged, feed_dict, _ = results["rows"][0]["runners"]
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
        "mirrored+loop": "skipped",
        "rllib": "skipped",
        "jax": "skipped",
        "default": "ok",
        "founding": "ok",
        "session": "ok",
        "unported": "ok",
    }
    printed = capsys.readouterr().out
    assert "rllib: n/a: RLlib cannot cut a batch of 128 into 3" in printed
    ratios = " +".join(f"{each['ratio']:.2f}" for each in row["standing"].values())
    assert len(row["standing"]) == 4 and re.search(rf"policy +3 +{ratios}", printed)


@pytest.mark.slow
def test_workers_race_the_multi_worker_strategy():
    (row,) = run("--workers", "2", "--width", "4", "--threads", "default", *BRIEFLY)["rows"]
    assert (row["workers"], row["towers"]) == (2, 1)
    assert [runner["name"] for runner in row["runners"]] == [
        "resident",
        "multiworker",
        "multiworker+xla",
        "default",
    ]
    assert row["verdict"]["ratio"] > 0


def test_a_failed_runner_is_named_and_sets_the_exit_status(monkeypatch, capsys):
    broken = _lineup.Entry("broken", False, "_peers.feed_dict.FeedDictLoop", [{"threads": None}])
    monkeypatch.setattr(_lineup, "peer_entries", lambda *_: [broken])
    (row,) = run(
        "--devices", "1", "--feed", "staged", "--jit", "--threads", "default", *BRIEFLY, status=1
    )["rows"]
    assert [(runner["name"], runner["status"]) for runner in row["runners"]] == [
        ("staged", "ok"),
        ("staged+jit", "ok"),
        ("broken", "failed"),
        ("default", "ok"),
    ]
    assert "Failed: broken on policy" in capsys.readouterr().err


two_cores = pytest.mark.skipif(len(usable_cores()) < 2, reason="pins two cores")


@two_cores
def test_real_scaling_gives_each_tower_the_same_rows(capsys):
    flags = "--real-scaling --devices 2 --tower-rows 6 --width 4 --feed resident --threads default"
    (report,) = run(*flags.split(), *BRIEFLY)["real_scaling"]
    assert list(report["curves"]) == ["resident", "feed_dict", "default"]
    one, two = (runner["rounds"] for runner in report["runners"][:2])
    point = report["curves"]["resident"][1]
    assert point["efficiency"] == statistics.median(b / a for a, b in zip(one, two)) / 2
    assert point["step_ms"] == pytest.approx(12_000 / statistics.median(two))
    assert "2 towers on 2" in capsys.readouterr().out


@two_cores
def test_calibration_sets_a_prediction_beside_a_measurement(capsys):
    results = run("--calibrate", "--devices", "2", "--width", "4", *BRIEFLY)
    (simulation,) = results["simulations"]
    assert results["hardware"]["this machine"]["tflops"] > 0
    predicted, measured = simulation["predictions"][1], simulation["measured"][1]
    assert predicted["towers"] == measured["towers"] == 2
    ratio = predicted["step_ms"] / measured["step_ms"]
    assert re.search(rf"{measured['step_ms']:,.3f} +{ratio:.2f}", capsys.readouterr().out)


def test_a_users_model_is_simulated_and_a_broken_one_named(capsys):
    models = "tests.benchmark.small:one_matrix,tests.benchmark.small:no_batch"
    flags = f"--simulate --model {models} --devices 3 --tower-rows 100 --tflops 7 --link-us 0"
    results = run(*flags.split(), status=1)
    printed = capsys.readouterr()
    assert "Simulated, not measured: tests.benchmark.small:one_matrix, 100 rows" in printed.out
    assert re.search(r"(?s)small:no_batch: .*must return \(trainer, batch\)", printed.err)
    assert results["hardware"]["pcie"] == PRESETS["pcie"]._replace(tflops=7, link_us=0)._asdict()
    (simulation,) = results["simulations"]
    assert (simulation["model_bytes"], simulation["traced_rows"]) == (4 * 256 * 256, 4)
    one, three = simulation["graphs"]
    assert (one["flops"], three["flops"]) == (4 * 100 * 256**2, 4 * 300 * 256**2)
    # However the sum is arranged, some device sends a gradient and receives a sum.
    assert one["bytes_over_model"] < 0.01 and three["bytes_over_model"] >= 2
    lines = {(line["hardware"], line["towers"]): line for line in simulation["predictions"]}
    assert lines["pcie", 3]["efficiency"] < lines["nvlink", 3]["efficiency"] < 1
    assert lines["pcie", 3]["examples_per_second"] == 300_000 / lines["pcie", 3]["step_ms"]


@pytest.mark.parametrize("communication", ["nccl", "ring"])
def test_hosts_are_simulated_from_a_real_ranks_graph(communication):
    flags = "--simulate nvlink --model tests.benchmark.small:centred --devices 2 --hosts 8"
    network = f"--communication {communication} --network-speed 0.01 --network-us 70"
    (simulation,) = run(*flags.split(), *network.split())["simulations"]
    line = simulation["predictions"][-1]
    assert (line["hosts"], line["towers"]) == (8, 16)
    # At 1,000 bytes a millisecond. The row count, the mean and its gradient are gathered.
    gradient, small = 2 * 7 / 8 * 4 * 256**2, 7 * (2 * 8 + 2 * 8 * 256)
    assert line["link_ms"] == pytest.approx((gradient + small) / 1000, abs=2)
    # The link is free during the ring's hops, but not during NCCL's.
    hops = 3 * 7 * 0.5 if communication == "nccl" else (14 + 3 * 7) * 0.07
    idle = line["step_ms"] - line["free_links_ms"] - line["link_ms"]
    assert idle == pytest.approx(hops, abs=0.6)


@pytest.mark.slow
def test_a_slow_link_carries_the_gradient_no_faster_than_it_was_set_to(capsys):
    if (
        os.geteuid()
        or not shutil.which("tc")
        or subprocess.run(["unshare", "-n", "true"]).returncode
    ):
        pytest.skip("needs root, iproute2 and network namespaces")
    with mock.patch.object(_lineup, "PACKS", [1]):
        flags = "--slow-link --model mlp --width 256 --threads default --rounds 1 --seconds 0.01"
        (report,) = run(*flags.split())["slow_link"]
    free, *slow = report["runners"]
    assert report["gradient_bytes"] == 4 * (785 * 256 + 257 * 256 + 257 * 10)
    assert free["status"] == "ok" and len(slow) == 3
    assert all(256e3 / each["examples_per_second"] > 0.8 * report["exchange_ms"] for each in slow)
    assert f"{report['hidden']:.0%} of the exchange" in capsys.readouterr().out
    assert not glob.glob(f"/var/run/netns/multigpu-{os.getpid()}-*")


def test_a_check_runs_instead_of_the_race(capsys):
    results = run("--checks", "fit-cost", "--feed", "resident", "--devices", "1")
    (line,) = results["checks"]["fit-cost"]["cases"]
    assert (line["feed"], line["towers"], line["rows"]) == ("resident", 1, 4096)
    assert f"{line['fixed_ms']:,.3f}" in capsys.readouterr().out
    assert "rows" not in results


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model policy,vgg", "'vgg' is not one of"),
        ("--model mine:build", "--model mine:build needs --simulate"),
        ("--simulate --model mine:build --width 3", "do not reach mine:build"),
        ("--simulate infiniband", "'infiniband' is not one of"),
        ("--simulate --peers", "--peers has no meaning with --simulate"),
        ("--simulate --link-speed 0", "above 0, got '0'"),
        ("--simulate --op-us nan", "0 or more, got 'nan'"),
        ("--simulate --traced-rows 1", "must be 2 or more"),
        ("--simulate --network-speed 3", "need --hosts"),
        ("--hosts 2", "need"),
        ("--slow-link --model recommender", "without tables"),
        ("--tflops 3", "--tflops needs --simulate"),
        ("--tower-rows 3", "--tower-rows needs --real-scaling or --simulate or --calibrate"),
        ("--real-scaling --batch-size 8", "--batch-size has no meaning with --real-scaling"),
        ("--real-scaling --devices 5000", "5000"),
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


def test_the_docs_name_only_flags_that_the_script_has():
    script = [sys.executable, str(ROOT / "scripts" / "benchmark.py"), "--help"]
    usage = subprocess.run(script, capture_output=True, text=True, check=True, timeout=100).stdout
    text = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8")
        for page in ("benchmark.rst", "performance.rst")
    )
    named, known = (set(re.findall(r"--[a-z][a-z-]*", each)) for each in (text, usage))
    assert "--peers" in named and named <= known
    assert all(f"``{name}``" in text for name in [*_flags.MODELS, *PRESETS])
