import json

import pytest

from multigpu_tf.benchmark._scaling import scaling
from multigpu_tf.benchmark._traces import findings, summarize

GPU_0, GPU_1 = "/device:GPU:0", "/device:GPU:1"


@pytest.fixture
def summary(tmp_path):
    def summary(*ops, transfers=()):
        """Each op is (phase, device, start, duration); each transfer (from, to, bytes)."""
        keys = ("phase", "device", "start_us", "duration_us")
        step = {
            "version": 1,
            "ops": [dict(zip(keys, op), name=f"op{i}", op="Op") for i, op in enumerate(ops)],
            "transfers": [dict(zip(("source", "destination", "bytes"), t)) for t in transfers],
        }
        path = tmp_path / "trace.json"
        path.write_text(json.dumps({"traceEvents": [], "multigpu_tf": step}))
        return summarize(path)

    return summary


def test_the_figures_of_a_step(summary):
    trace = summary(
        ("input", GPU_0, 1000, 10),
        ("towers", GPU_0, 1010, 100),
        ("towers", GPU_0, 1020, 40),
        ("towers", GPU_1, 1060, 150),
        ("reduction", GPU_0, 1210, 120),
        ("update", GPU_0, 1330, 80),
        transfers=[(GPU_0, GPU_1, 4), (GPU_1, GPU_0, 8), (GPU_0, GPU_1, 16)],
    )
    assert trace["shares"] == {"input": 0.02, "towers": 0.58, "reduction": 0.24, "update": 0.16}
    assert (trace["ops"], trace["step_us"], trace["small_op_share"]) == (6, 410, 0.02)
    assert trace["tower_us"] == {GPU_0: 100, GPU_1: 150}
    assert trace["towers_at_once"] == 250 / 200
    assert [op["name"] for op in trace["slowest"]] == ["op3", "op4", "op1", "op5", "op2"]
    assert (trace["transfers"], trace["bytes"]) == (3, 28)
    assert trace["routes"][0] == {"source": GPU_0, "destination": GPU_1, "bytes": 20}


HEALTHY = [("towers", GPU_0, 0, 1000), ("towers", GPU_1, 0, 1000)]


@pytest.mark.parametrize(
    ("ops", "words"),
    [
        (HEALTHY, "more towers should be faster"),
        ([("towers", GPU_0, 5 * i, 5) for i in range(9)], "bound by starting ops"),
        ([*HEALTHY, ("reduction", GPU_0, 1000, 2000)], "largest part is the reduction (50%)"),
        ([*HEALTHY, ("input", GPU_0, -3000, 3000)], "largest part is the input (60%)"),
        ([HEALTHY[0], ("towers", GPU_1, 1000, 1000)], "1.0 of 2 towers computed at once"),
        ([HEALTHY[0], ("towers", GPU_1, 0, 2000)], f"{GPU_1} computed 2.0 times as long"),
    ],
)
def test_the_reading_names_the_cause_and_no_other(summary, ops, words):
    (sentence,) = findings(summary(*ops))
    assert words in sentence


def test_the_reading_warns_of_logical_cpu_devices(summary):
    trace = summary(("towers", "/device:CPU:0", 0, 99), ("towers", "/device:CPU:1", 0, 99))
    assert "add no computing power" in findings(trace)[-1]


def test_efficiency_is_against_the_fewest_towers_that_ran(summary):
    def row(towers, **speeds):
        runners = [
            {"name": name, "status": "ok" if speed else "skipped", "examples_per_second": speed}
            for name, speed in speeds.items()
        ]
        return {"model": "mlp", "towers": towers, "runners": runners, "trace": summary(*HEALTHY)}

    rows = [row(1, ours=100, peer=None), row(2, ours=150, peer=50), row(4, ours=80, peer=75)]
    (report,) = scaling(rows, "ours")
    assert [point["efficiency"] for point in report["curves"]["ours"]] == [1, 0.75, 0.2]
    assert [point["efficiency"] for point in report["curves"]["peer"]] == [1, 0.75]
    assert report["reading"][0].startswith("2 towers were faster than 1 (1.50")
    assert report["reading"][1].startswith("4 towers were slower than 1 (0.80")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "cannot read"),
        ("[]", "not written by Trainer.fit"),
        ('{"traceEvents": []}', "not written by Trainer.fit"),
        ('{"multigpu_tf": {"version": 2}}', "format version 2"),
        ('{"multigpu_tf": {"version": 1, "ops": []}}', "holds no ops"),
        ('{"multigpu_tf": {"version": 1, "ops": [{}], "transfers": []}}', "damaged"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, text, words):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=words):
        summarize(tmp_path / "other.json")
