"""Each rule, and its gradient, against the op on one device."""

import pytest

import multigpu_tf as mg
from tests.partition import cases
from tests.partition.oracle import F64, assert_same, feeds_for
from tests.support import devices, v1

pytestmark = pytest.mark.usefixtures("graph")


def inputs(rows):
    return [v1.placeholder(F64, [rows, 4, 6]), v1.placeholder(v1.int32, [rows, 4])]


def with_gradients(case, rows):
    x, ids = given = inputs(rows)
    before = len(v1.trainable_variables())
    outputs = v1.nest.flatten(case(x, ids))
    terms = [v1.reduce_sum(v1.cast(v1.sin(t), F64)) for t in outputs if t.dtype.is_floating]
    gradients = v1.gradients(terms, [x, *v1.trainable_variables()[before:]]) if terms else []
    return [outputs, [v1.convert_to_tensor(g) for g in gradients if g is not None]], given


def check(case, stays_on_towers):
    """With an open row count, which may be under the tower count, and with a static one."""
    (loose, given), (fixed, more) = with_gradients(case, None), with_gradients(case, 5)
    feeds = [{**each, **feeds_for(more)[0]} for each in feeds_for(given)]
    tensors = [t for op in v1.get_default_graph().get_operations() for t in op.outputs]
    is_single = any(t.dtype == v1.float32 and t.shape.ndims for t in tensors)
    assert_same([loose, fixed], given + more, feeds, tolerance=2e-5 if is_single else None)
    if stays_on_towers:
        assert mg.plan(loose, given, devices(3)).on_one_device == []
        assert mg.plan(fixed, more, devices(3)).on_one_device == []


@pytest.mark.parametrize("name", cases.ON_TOWERS)
def test_a_rule_keeps_the_rows_on_the_towers(name):
    check(cases.ON_TOWERS[name], True)


@pytest.mark.parametrize("name", cases.GATHERED)
def test_ops_that_need_other_rows_are_exact(name):
    check(cases.GATHERED[name], False)


def test_every_elementwise_op():
    x, _ = inputs(None)
    outputs = {kind: function(x) for kind, function in cases.elementwise_ops().items()}
    assert len(outputs) > 100
    assert_same(outputs, [x], feeds_for([x]))
    assert mg.plan(outputs, [x], devices(3)).on_one_device == []
