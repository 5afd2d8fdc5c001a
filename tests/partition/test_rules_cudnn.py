"""cuDNN's RNNs have no CPU kernel, so a stand-in takes their place in the finished graph."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition.oracle import F64, assert_close, control_flow, normal, parallel
from tests.support import devices, v1, weight

pytestmark = pytest.mark.usefixtures("graph")

STEPS, UNITS = 4, 3


def stand_in(op):
    """A row-wise function of all inputs, as strict as the kernel about its reserve space."""
    has_lengths, is_lstm = op.type.endswith("V3"), op.get_attr("rnn_mode") == b"lstm"
    is_time_major = not has_lengths or op.get_attr("time_major")

    def turned(array):
        return array if is_time_major or array.ndim < 3 else array.swapaxes(0, 1)

    def run(*arrays):
        x, h, c, params, *rest = map(turned, arrays)
        lengths = rest.pop(0) if has_lengths else np.full(x.shape[1], STEPS)
        assert 0 < x.shape[1] == h.shape[1] == len(lengths) and lengths.min() > 0
        mask = (np.arange(STEPS)[:, None] < lengths)[..., None]
        reserve = np.concatenate([x.ravel(), h.ravel(), [7.0]])
        spaces = [reserve, np.int8([x.shape[1]])]
        if "Backprop" not in op.type:
            results = [(x * params + h[:1]) * mask, 2 * h, 3 * c if is_lstm else 0.0, *spaces]
        else:
            _, _, _, dy, dh, dc, *given = rest
            assert all(np.array_equal(a, b) for a, b in zip(given, spaces))
            dy = dy * mask
            dh = 2 * dh + dy.sum(0) * (np.arange(len(h)) == 0)[:, None, None]
            results = [dy * params, dh, 3 * dc if is_lstm else 0.0, (dy * x).sum((0, 1))]
        return [turned(np.asarray(each)) for each in results[: len(op.outputs)]]

    return run


def assert_same(graph, fetches, x, counts):
    names = [[t.name for t in each] for each in (parallel(fetches, [x]), fetches)]
    definition = graph.as_graph_def()
    with v1.Graph().as_default() as copy:
        for node in definition.node:
            node.device = ""
            if node.op.startswith("Cudnn"):
                op = graph.get_operation_by_name(node.name)
                with copy.name_scope("stand_in"):
                    given = [v1.placeholder(each.dtype) for each in op.inputs]
                    results = v1.py_func(stand_in(op), given, [t.dtype for t in op.outputs])
                node.op = "PyFunc"
                node.ClearField("attr")
                node.MergeFrom(v1.NodeDef(attr=results[0].op.node_def.attr))
        v1.import_graph_def(definition, name="")
        with v1.Session() as sess:
            sess.run([each.initializer.name for each in graph.get_collection("variables")])
            for count in counts:
                assert_close(*sess.run(names, {x.name: normal(count, STEPS, UNITS)}))


def rnn(x, params, kind="CudnnRNNV3", layers=1, **options):
    """Takes and gives the rows first."""
    is_time_major, is_lstm = options.get("time_major", True), "rnn_mode" not in options

    def turned(tensor):
        return v1.transpose(tensor, [1, 0, 2]) if is_time_major else tensor

    if kind == "CudnnRNNV3":
        options["sequence_lengths"] = 2 + v1.cast(x[:, 0, 0] > 0, v1.int32)
    state = turned(x[:, :layers])
    y, h, c, *_ = getattr(v1.raw_ops, kind)(
        input=turned(x),
        input_h=state,
        input_c=v1.cos(state) if is_lstm else v1.constant(0, F64),
        params=params,
        **options,
    )
    return v1.tanh(turned(y) + turned(h + c if is_lstm else h)[:, :1])


def in_a_loop(x, params):
    return v1.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, rnn(t, params)), [0, x])[1]


def in_a_branch(x, params):
    return v1.cond(v1.reduce_sum(params) < 100, lambda: rnn(x, params), lambda: x)


MODELS = {
    "v1": lambda x, params: rnn(x, params, "CudnnRNN", layers=2),
    "v2": lambda x, params: rnn(x, params, "CudnnRNNV2", rnn_mode="gru"),
    "time-major": rnn,
    "as Keras calls it": lambda x, params: rnn(rnn(x, params), params, time_major=False),
    "gru": lambda x, params: rnn(x, params, time_major=False, rnn_mode="gru"),
    "dropout": lambda x, params: rnn(x, params, layers=2, dropout=0.5),
    "loop": in_a_loop,
    "branch": in_a_branch,
}


def build(model, rows=None):
    x, params = v1.placeholder(F64, [rows, STEPS, UNITS]), weight("params", [UNITS])
    with control_flow(1):  # the stand-in cannot reach into a function
        result = model(x, v1.identity(params))
        return x, [result, *v1.gradients(v1.sin(result), [x, params])]


def kernels(graph, tower):
    ops = [op for op in graph.get_operations() if op.name.startswith(f"tower_{tower}/")]
    return [op for op in ops if op.type.startswith("CudnnRNN")]


@pytest.mark.parametrize("name, rows", [*((name, None) for name in MODELS), ("time-major", 2)])
def test_each_tower_runs_its_own_rows(graph, name, rows):
    x, fetches = build(MODELS[name], rows)
    assert mg.plan(fetches, [x], devices(3)).on_one_device == []
    assert_same(graph, fetches, x, [rows] if rows else [7, 1])
    assert {"Backprop" in op.type for op in kernels(graph, 2)} == {False, True}


def test_the_forward_kernel_runs_once_on_a_tower(graph):
    x, fetches = build(rnn)
    parallel(fetches, [x])
    forward, backward = kernels(graph, 1)
    assert list(backward.inputs)[-2:] == forward.outputs[-2:]


def test_towers_drop_different_units(graph):
    x, fetches = build(MODELS["dropout"])
    parallel(fetches, [x])
    assert len({kernels(graph, tower)[0].get_attr("seed") for tower in range(3)}) == 3


@pytest.mark.parametrize(
    "options, why",
    [
        (dict(layers=2, dropout=0.5, seed=1), "its dropout is drawn in one piece"),
        (dict(layers=2, time_major=False), "its states are not stored row by row"),
    ],
)
def test_what_depends_on_a_rows_place_runs_once(graph, options, why):
    x, fetches = build(lambda x, params: rnn(x, params, **options))
    assert why in str(mg.plan(fetches, [x], devices(3)))
    assert_same(graph, fetches, x, [5])
    assert kernels(graph, 0) == []
