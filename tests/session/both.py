"""Runs one program in a plain session and in ours."""

import multigpu_tf as mg
from tests.partition.oracle import assert_close, normal
from tests.support import devices, v1, weight

F64 = v1.float64


def centered(hidden):
    return hidden - v1.reduce_mean(hidden, 0)


def model(x, y):
    """Its rows meet, so towers that each saw only their own would train differently."""
    hidden = v1.matmul(x, weight("w1", [3, 4]))
    hidden = v1.tanh(centered(hidden), name="hidden")
    return v1.reduce_mean(v1.square(v1.matmul(hidden, weight("w2", [4, 1]))[:, 0] - y), name="loss")


def training(rows=None):
    x, y = v1.placeholder(F64, [rows, 3], "x"), v1.placeholder(F64, [rows], "y")
    loss = model(x, y)
    return x, y, loss, v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss, name="train")


def fed(rows=7):
    return {"x:0": normal(rows, 3), "y:0": normal(rows)}


def spreading(towers=2, **options):
    return mg.Session(devices=devices(towers), **options)


def on_both(program, spread_kinds=1, tolerance=None, share=0.9, **options):
    """``program(open_session)`` returns results and its session. Returns ours, closed."""
    outcomes = []
    for open_session in (v1.Session, lambda **more: spreading(**options, **more)):
        with v1.Graph().as_default():
            results, sess = program(open_session)
            outcomes.append([results, mg.get_weights(sess)])
            sess.close()
    assert_close(*outcomes[::-1], tolerance)
    assert len(sess.plans) == spread_kinds and all(plan.share > share for plan in sess.plans), (
        sess.plans
    )
    return sess


def started(sess):
    sess.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
    return sess


def nodes_of(sess, fetches, feed=None):
    """Runs them, and returns the nodes of the graphs that ran."""
    metadata = v1.RunMetadata()
    sess.run(fetches, feed, v1.RunOptions(output_partition_graphs=True), metadata)
    return [node for graph in metadata.partition_graphs for node in graph.node]


def products_ran_on(sess, fetches, feed=None):
    nodes = nodes_of(sess, fetches, feed)
    return len({node.device for node in nodes if "MatMul" in node.op})


TOWERS = len(set(devices(2)))
