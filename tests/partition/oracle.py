"""Runs a graph as it stands and as the towers run it, from the same state."""

import contextlib
import warnings

import numpy as np

import multigpu_tf as mg
from tests.support import devices, v1

F64 = v1.float64


def parallel(fetches, inputs, towers=3):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only .* of the arithmetic")
        return mg.parallelize(fetches, inputs, devices(towers))


def session(towers=3, is_soft=True):
    config = mg.session_config(devices(towers))
    config.allow_soft_placement = is_soft
    config.operation_timeout_in_ms = 120_000
    sess = v1.Session(config=config)
    sess.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
    sess.run(v1.get_collection(v1.GraphKeys.TABLE_INITIALIZERS))
    return sess


def assert_close(got, expected, tolerance=None, what=""):
    """Within 1e-9 of a float64 tensor's scale, and 2e-4 of a float32 one's."""
    got, expected = v1.nest.flatten(got), v1.nest.flatten(expected)
    assert len(got) == len(expected)
    for index, (a, b) in enumerate(zip(map(np.asarray, got), map(np.asarray, expected))):
        where = f"{what} [{index}]"
        assert (a.shape, a.dtype) == (b.shape, b.dtype), where
        if b.dtype.kind not in "fc":
            np.testing.assert_array_equal(a, b, err_msg=where)
            continue
        limit = tolerance or (1e-9 if np.finfo(b.dtype).bits == 64 else 2e-4)
        scale = np.max(np.abs(b), initial=1, where=np.isfinite(b))
        np.testing.assert_allclose(a, b, rtol=0, atol=limit * scale, err_msg=where)


def assert_same(fetches, inputs, feeds, towers=3, tolerance=None):
    """Compares every fetch, and all variables afterwards, over one step for each feed."""
    spread = parallel(fetches, inputs, towers)
    variables = v1.global_variables() + v1.local_variables()
    resets = [variable.initializer for variable in variables]
    with session(towers, is_soft=False) as sess:  # as a program's own plain session is
        first, results = sess.run(variables), []
        for each in (fetches, spread):
            sess.run(resets, {reset.inputs[1]: value for reset, value in zip(resets, first)})
            results.append([[sess.run(each, feed) for feed in feeds], sess.run(variables)])
    (expected, weights), (got, spread_weights) = results
    assert_close(got, expected, tolerance, "fetch")
    for variable, a, b in zip(variables, spread_weights, weights):
        assert_close(a, b, tolerance, variable.name)


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.RandomState([seed, *shape]).normal(size=shape).astype(dtype)


def feeds_for(inputs, counts=(7, 2), high=4):
    """Random values for placeholders whose first axis holds the rows."""

    def values(tensor, rows, seed):
        shape = [tensor.shape.as_list()[0] or rows, *tensor.shape.as_list()[1:]]
        if tensor.dtype.is_integer:
            return np.random.RandomState([seed, rows]).randint(0, high, shape)
        return normal(*shape, seed=seed)

    return [{t: values(t, rows, i) for i, t in enumerate(inputs)} for rows in counts]


@contextlib.contextmanager
def control_flow(version):
    before = v1.control_flow_v2_enabled()
    switch = {False: v1.disable_control_flow_v2, True: v1.enable_control_flow_v2}
    switch[version == 2]()
    try:
        yield
    finally:
        switch[before]()


def devices_that_ran(sess, fetches, feed, kinds):
    """The devices on which ops of these types were placed."""
    metadata = v1.RunMetadata()
    sess.run(fetches, feed, v1.RunOptions(output_partition_graphs=True), metadata)
    return {
        node.device
        for graph in metadata.partition_graphs
        for node in graph.node
        if any(kind in node.op for kind in kinds)
    }
