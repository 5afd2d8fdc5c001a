"""Pins the public surface: programs written against it must keep working."""

import inspect
import pickle

import pytest

import multigpu_tf as mg
from multigpu_tf import distributed
from tests.support import column, devices, linear, session, sgd

FEED = "example, batch_size, devices=None, *, dtypes=None"
STEPS = "self, sess, fetches, data, *, epochs=1, shuffle=True, seed=None, feed_dict=None"
SIGNATURES = {
    "flatten": "batch, start=0, stop=2",
    "concatenate": "batches",
    "shuffle": "batch, seed=None",
    "make_divisible_by": "array_or_batch, n",
    "split": "batch, n",
    "to_sequences": "batch, lengths, max_len, state_keys=()",
    "session_config": "devices=None, *, threads=None",
    "placement": "sess, fetches, feed_dict=None",
    "get_weights": "sess, var_list=None",
    "set_weights": "sess, weights",
    "average_gradients": "tower_grads, weights=None, *, method='concat', missing='skip'",
    "StagedFeed": FEED,
    "StagedFeed.steps": STEPS,
    "ResidentFeed": FEED,
    "ResidentFeed.steps": STEPS,
    "Towers": "tower_fn, inputs, devices=None, *, training=True, variable_device=None, group=None, "
    "whole_batch=True, jit=None, precision=None",
    "Towers.gradients": "self, loss='loss', var_list=None, *, optimizer=None, method='auto'",
    "Mean": "value, weight=1",
    "Sum": "value, *, axis=None",
    "Min": "value, *, axis=None",
    "Max": "value, *, axis=None",
    "First": "value",
    "Metric": "metric, *tensors, **options",
    "Trainer.predict": "self, sess, data, outputs=None, feed_dict=None",
    "History": "",
    "History.examples_per_second": None,
    "History.path": None,
    "parallelize": "fetches, inputs=None, devices=None, *, group=None, jit=None, precision=None",
    "plan": "fetches, inputs=None, devices=None",
    "Session": "target='', graph=None, config=None, *, devices=None, jit=None, precision=None, "
    "check=False, group=None",
    "enable": "devices=None, *, jit=None, precision=None, check=False, group=None",
    "function": "fn=None, *, devices=None, jit=None, precision=None",
    "Plan": None,
    "tower_index": "",
    "is_training": "",
    "keras_call": "model, *args, **kwargs",
    "batch_mean": "x, axis=0",
    "sync_batch_norm": "x, *, name, momentum=0.99, epsilon=0.001, training=None",
    "check_towers": "tower_fn, batch, devices, *, dtypes=None, tolerance=None, whole_batch=True",
    "Trainer": "tower_fn, optimizer, example, batch_size, devices=None, *, feed='auto', "
    "method='auto', jit=None, dtypes=None, variable_device=None, var_list=None, "
    "global_step=None, after_update=None, clip_norm=None, accumulate=1, loss_scale=None, "
    "skip_nonfinite=False, group=None, precision=None, whole_batch=True, carry=None, "
    "clip_jointly=False, compress=None",
    "Trainer.fit": "self, sess, data, epochs=1, *, shuffle=True, seed=None, feed_dict=None, "
    "max_steps=None, on_epoch=None, validation=None, checkpoint_dir=None, checkpoint_every=None, "
    "resume=False, saver=None, log_dir=None, timeline=None, progress=None, read_ahead=None, "
    "shared_data=False",
    "Trainer.evaluate": "self, sess, data, feed_dict=None",
}
DISTRIBUTED = {
    "current": "",
    "join": "devices=None, timeout=60, *, address=None, rank=None, size=None, token=None, "
    "communication='auto', trusted_network=False",
    "launch": "work, workers=1, devices=None, *, address=None, max_failures=0, timeout=60, "
    "communication='auto', trusted_network=False",
    "Group": None,  # only the library makes these two
    "GroupError": None,
    "Group.session": "self, graph=None, config=None",
    "Group.share": "self, n",
    "Group.allreduce": "self, x, op='mean', weight=1",
    "Group.allreduce_async": "self, x, op='mean', weight=1",
    "Group.reduce": "self, x, dst=0, op='sum'",
    "Group.broadcast": "self, x, src=0",
    "Group.allgather": "self, x",
    "Group.broadcast_object": "self, obj=None, src=0",
    "Group.barrier": "self",
    "Group.subgroup": "self, size",
    "Group.broadcast_variables": "self, sess, var_list=None",
}
PINNED = {mg: SIGNATURES, distributed: DISTRIBUTED}


def find(owner, path):
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


@pytest.mark.parametrize("module", PINNED, ids=lambda module: module.__name__)
def test_the_public_names_are_the_pinned_ones(module):
    public = set(module.__all__)
    for name in module.__all__:
        owner = find(module, name)
        if inspect.isclass(owner):
            built_in = [base for base in owner.__mro__ if "multigpu_tf" not in base.__module__]
            members = set(dir(owner)).difference(*map(dir, built_in))
            public |= {f"{name}.{member}" for member in members if member[0] != "_"}
    assert public == set(PINNED[module])
    others = {"annotations", "benchmark", "distributed", "examples"}
    assert {name for name in dir(module) if name[0] != "_"} - others == set(module.__all__)


@pytest.mark.parametrize(
    "module, path",
    [
        (module, path)
        for module in PINNED
        for path, pin in PINNED[module].items()
        if pin is not None
    ],
)
def test_signature(module, path):
    parameters = inspect.signature(find(module, path)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({PINNED[module][path]})"
    assert inspect.getdoc(find(module, path))


def test_the_exported_types_are_those_that_users_get(graph):
    trainer = mg.Trainer(linear, sgd(), column([1]), 1, devices(1))
    with session(1) as sess:
        assert type(trainer.fit(sess, column([1]))) is mg.History
    assert type(trainer.towers) is mg.Towers
    assert type(distributed.current()) is distributed.Group
    assert issubclass(distributed.GroupError, RuntimeError)


def test_a_pickled_history_names_no_private_module():
    history = mg.History()
    history["loss"], history.steps = [0.5], 3
    stored = pickle.dumps(history)
    assert b"multigpu_tf._" not in stored
    assert (pickle.loads(stored), pickle.loads(stored).steps) == ({"loss": [0.5]}, 3)
