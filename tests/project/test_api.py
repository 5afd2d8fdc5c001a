"""Pins the public surface: programs written against it must keep working."""

import inspect

import pytest

import multigpu_tf as mg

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
    "Towers": "tower_fn, inputs, devices=None, *, training=True, variable_device=None, group=None",
    "Towers.gradients": "self, loss='loss', var_list=None, *, optimizer=None, method='auto'",
    "Mean": "value, weight=1",
    "Sum": "value, *, axis=None",
    "Min": "value, *, axis=None",
    "Max": "value, *, axis=None",
    "First": "value",
    "History": "",
    "tower_index": "",
    "is_training": "",
    "batch_mean": "x, axis=0",
    "sync_batch_norm": "x, *, name, momentum=0.99, epsilon=0.001, training=None",
    "check_towers": "tower_fn, batch, devices, *, dtypes=None, tolerance=None",
    "Trainer": "tower_fn, optimizer, example, batch_size, devices=None, *, feed='auto', "
    "method='auto', jit=False, dtypes=None, variable_device=None, var_list=None, "
    "global_step=None, after_update=None, clip_norm=None, accumulate=1, loss_scale=None, "
    "skip_nonfinite=False, group=None",
    "Trainer.fit": "self, sess, data, epochs=1, *, shuffle=True, seed=None, feed_dict=None, "
    "max_steps=None, on_epoch=None, validation=None, checkpoint_dir=None, checkpoint_every=None, "
    "resume=False, saver=None, log_dir=None, timeline=None, progress=None",
    "Trainer.evaluate": "self, sess, data, feed_dict=None",
}


def find(path):
    owner = mg
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


def test_the_public_names_are_the_pinned_ones():
    public = set(mg.__all__)
    for name in mg.__all__:
        if inspect.isclass(find(name)):
            public |= {f"{name}.{member}" for member in dir(find(name)) if member[0] != "_"}
    assert public == set(SIGNATURES)
    packages = {"benchmark", "distributed", "examples"}
    assert {name for name in dir(mg) if name[0] != "_"} - packages == set(mg.__all__)


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    parameters = inspect.signature(find(path)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[path]})"
    assert inspect.getdoc(find(path))
