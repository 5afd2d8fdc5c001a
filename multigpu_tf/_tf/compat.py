"""Private TensorFlow names, and differences between versions. Only two other modules have any."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import itertools
import os
import sys
import threading
import traceback
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import tensorflow
from tensorflow.core.framework import function_pb2, tensor_pb2
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import device_lib
from tensorflow.python.client import session as _session
from tensorflow.python.client import timeline as _timeline
from tensorflow.python.data.ops import dataset_ops as _datasets
from tensorflow.python.framework import config as _config
from tensorflow.python.framework import function as _function
from tensorflow.python.framework import function_def_to_graph as _function_import
from tensorflow.python.framework import kernels as _kernels
from tensorflow.python.framework import random_seed as _random_seed
from tensorflow.python.ops import control_flow_ops as _control_flow
from tensorflow.python.ops import control_flow_util as _control_flow_util
from tensorflow.python.ops import data_flow_ops as _data_flow
from tensorflow.python.ops import resource_variable_ops as _resource_variables
from tensorflow.python.ops import script_ops as _script_ops
from tensorflow.python.ops import template as _template
from tensorflow.python.ops import variable_scope as _variable_scope
from tensorflow.python.ops import variables as _variables
from tensorflow.python.util import nest as _nest

# The v1 API is the one spelling that 1.15 and 2.x share.
tf = tensorflow.compat.v1

# TensorFlow ships no type information; these say what a value is.
Tensor = Any
Operation = Any
Variable = Any
Session = Any
Graph = Any
NodeDef = Any

IS_V1 = tensorflow.__version__.startswith("1.")
_stateful: dict[str, bool] = {}
_extension_lock = threading.RLock()
_ROUND_OP_COUNT = 1 << 16
_function_numbers = itertools.count()
_KERAS_2_PACKAGES = ("tf_keras.src", "keras.src", "keras", "tensorflow.python.keras")

py_func = _script_ops.py_func_common  # the public name logs that it is deprecated
StagingArea = _data_flow.StagingArea
TensorProto = tensor_pb2.TensorProto
flatten_with_paths = _nest.flatten_with_joined_string_paths


def require_graph_mode(what: str) -> None:
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{what} builds a graph: create it inside `with tf.Graph().as_default():`, or call "
            "tf.compat.v1.disable_eager_execution() first"
        )


# Devices


def device_count(device_type: str) -> int:
    """The accelerators that a session would see, counted without claiming their memory."""
    config = tf.config.experimental
    return sum(
        len(config.get_virtual_device_configuration(device) or [device])
        for device in config.get_visible_devices(device_type)
    )


def make_a_cpu_device() -> None:
    config = tf.ConfigProto(device_count={"GPU": 0}, intra_op_parallelism_threads=1)
    device_lib.list_local_devices(config)


def has_kernel(op_type: str, device_type: str, attrs: Mapping[str, Any]) -> bool:
    """Whether this build can run an op with these dtype attributes on that type of device."""

    def allows(constraint: Any) -> bool:
        wanted = attrs[constraint.name].type if constraint.name in attrs else 0
        return not wanted or wanted in constraint.allowed_values.list.type

    return any(
        kernel.device_type in (device_type, "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in _kernels.get_registered_kernels_for_op(op_type).kernel
    )


def uses_onednn() -> bool:
    """Whether TensorFlow 2 puts oneDNN's kernels in place of its own. The processor decides."""
    port = "tensorflow.python.util._pywrap_util_port"
    return not IS_V1 and importlib.import_module(port).IsMklEnabled()


def uses_tf32() -> bool:
    """Whether a GPU that has the TF32 format takes float32 products in it."""
    is_enabled = getattr(tf.config.experimental, "tensor_float_32_execution_enabled", bool)
    return is_enabled() and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def chrome_trace(step_stats: Any) -> str:
    return _timeline.Timeline(step_stats).generate_chrome_trace_format()


# Variables


def is_resource_variable(variable: Variable) -> bool:
    return _resource_variables.is_resource_variable(variable)


def is_partitioned(variable: Any) -> bool:
    return isinstance(variable, _variables.PartitionedVariable)


def set_initializer(variable: Variable, assignment: Operation) -> None:
    """Only a ``global_variables_initializer`` that is built afterwards runs it."""
    variable._initializer_op = assignment


def notes(graph: Graph, topic: str) -> dict[Any, Any]:
    """A dict that lives as long as the graph. Unlike a weak dict's values, it may refer to it."""
    graph.multigpu_notes = getattr(graph, "multigpu_notes", {})
    return graph.multigpu_notes.setdefault(topic, {})


def must_repeat(graph: Graph) -> bool:
    """Whether the program has asked for the same result in each run."""
    is_deterministic = getattr(_config, "is_op_determinism_enabled", lambda: False)()
    return graph.seed is not None or is_deterministic


def inside_template() -> bool:
    """Whether the caller runs under a function from ``make_template``."""
    return any(
        frame.f_globals.get("__name__") == _template.__name__
        for frame, _ in traceback.walk_stack(None)
    )


def scope_counts() -> dict[str, int]:
    """The live table from which default scope names get their suffix (dense, dense_1, ...)."""
    return _variable_scope.get_variable_scope_store().variable_scopes_count


@contextlib.contextmanager
def steady_op_seeds(graph: Graph, is_first: bool) -> Iterator[None]:
    """Makes the op seeds that a graph seed brings independent of the number of towers.

    TensorFlow 1 takes them from the count of ops so far. TensorFlow 2 counts its random ops, to
    which only a model's first copy should add.
    """
    counts = getattr(_random_seed, "_graph_to_seed_dict", None)
    before = None if counts is None else counts.get(graph, 0)
    if counts is None and is_first:  # the model's ops are numbered from a round count
        graph._next_id_counter += -graph._next_id_counter % _ROUND_OP_COUNT
    try:
        yield
    finally:
        if counts is not None and not is_first:
            counts[graph] = before


# Ops. Only `edits` may call the four that change one.


def set_input(op: Operation, index: int, tensor: Tensor) -> None:
    op._update_input(index, tensor)


def set_control_inputs(op: Operation, before: Sequence[Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(before))


def set_attr(op: Operation, name: str, **value: Any) -> None:
    op._set_attr(name, tf.AttrValue(**value))


def set_device(op: Operation, device: str) -> None:
    op._set_device(device)


def create_op(
    node: Any, inputs: list[Tensor], before: list[Operation], original: Operation
) -> Operation:
    """An op exactly as ``node`` says, whatever the device and control dependency scopes."""
    graph, create = original.graph, getattr(tf.Operation, "from_node_def", tf.Operation)
    loop = graph._get_control_flow_context()
    if not isinstance(loop, _control_flow.WhileContext):
        with graph._mutation_lock():
            return create(node, graph, inputs=inputs, control_inputs=before, original_op=original)

    # The loop would tie the ops of a copied inner loop to its own frame, so this does its work.
    for tensor in inputs:
        if tensor.name not in loop._values:
            with graph.device(node.device):
                loop.AddValue(tensor)
    entered = [loop._external_values.get(tensor.name) for tensor in inputs]
    inputs = [old if new is None else new for old, new in zip(inputs, entered)]
    is_call = node.op.endswith("PartitionedCall") and loop_context(original) is None
    if not before and (is_call or all(tensor is not None for tensor in entered)):
        before = [loop.GetControlPivot().op]
    loop.AddOp = lambda op: loop._values.update(tensor.name for tensor in op.outputs)
    try:
        with graph._mutation_lock():
            return create(node, graph, inputs=inputs, control_inputs=before, original_op=original)
    finally:
        del loop.AddOp


def attr_value(value: Any) -> Any:
    if isinstance(value, list):
        return tf.AttrValue(list={"shape": [shape.as_proto() for shape in value]})
    if isinstance(value, tf.TensorShape):
        return tf.AttrValue(shape=value.as_proto())
    if isinstance(value, tf.DType):
        return tf.AttrValue(type=value.base_dtype.as_datatype_enum)
    field = {bool: "b", int: "i", str: "s"}.get(type(value), "tensor")
    return tf.AttrValue(**{field: value.encode() if field == "s" else value})


def node_def(kind: str, name: str, attrs: Mapping[str, Any]) -> Any:
    return tf.NodeDef(op=kind, name=name, attr={key: attr_value(v) for key, v in attrs.items()})


@contextlib.contextmanager
def outside_scopes(graph: Graph) -> Iterator[None]:
    """Builds ops as if no name, device, colocation or control scope were open."""
    with graph.name_scope(None), graph.device(None), graph.control_dependencies(None):
        with graph.colocate_with(None, ignore_existing=True):
            yield


def is_stateful(op: Operation) -> bool:
    if op.type not in _stateful:  # `op_def` is parsed anew on each use
        _stateful[op.type] = op.op_def.is_stateful
    return _stateful[op.type]


def op_count(graph: Graph) -> int:
    return len(graph.operations) if hasattr(graph, "operations") else graph.version


def ops_since(graph: Graph, count: int) -> list[Operation]:
    """The ops built since ``op_count`` gave ``count``, without listing the older ones."""
    if hasattr(graph, "operations"):
        return graph.operations[count:]
    numbers = range(count + 1, graph.version + 1)
    return [graph._nodes_by_id[number] for number in numbers if number in graph._nodes_by_id]


def forward_op(op: Operation) -> Operation | None:
    """The op for whose gradient ``tf.gradients`` built this one, or of which it is a copy."""
    return op._original_op


def op_number(op: Operation) -> int:
    """Greater for an op that was built later."""
    return op._id


def function_nodes(op: Operation) -> list[Any]:
    """The ``NodeDef`` of each op inside the functions that a call, a v2 cond or a v2 loop runs."""
    seen: set[str] = set()
    nodes = [op.node_def]
    for node in nodes:
        names = [node.op]
        for attr in node.attr.values():
            names += [attr.func.name, *(function.name for function in attr.list.func)]
        for name in set(names) - seen:
            seen.add(name)
            function = op.graph._get_function(name) if name else None
            if function is not None:
                definition = getattr(function, "cached_definition", None) or function.definition
                nodes += definition.node_def
    return nodes[1:]


class FunctionBody(NamedTuple):
    inputs: list[Tensor]
    outputs: list[Tensor]
    effects: list[Operation]  # what must run, though no output needs it
    places: dict[Operation, int]  # in the function's definition


def function_body(
    graph: Graph, name: str, shapes: Sequence[Any], variables: Sequence[Operation | None]
) -> FunctionBody:
    """A function's ops in a graph of their own, with the shapes that these arguments give them."""
    function = graph._get_function(name)
    definition = getattr(function, "cached_definition", None) or function.definition
    # TensorFlow 1 leaves out the functions that are called by name, unless told to copy all.
    calls = any(is_function(graph, node.op) for node in definition.node_def)
    with graph.as_default():
        graph_def, flat = _function_import.function_def_to_graph_def(
            definition, list(shapes), calls
        )
    for node in graph_def.node:
        node.attr.pop("_class", None)
    for node, variable in zip(graph_def.node, variables):
        if variable is not None:  # as a placeholder, the handle would not tell the value's shape
            node.CopyFrom(tf.NodeDef(name=node.name, op=variable.type, attr=variable.node_def.attr))
            node.attr.pop("_class", None)
    with tf.Graph().as_default() as body:
        tf.import_graph_def(graph_def, name="")
    signature = definition.signature
    return FunctionBody(
        [body.get_tensor_by_name(flat[arg.name]) for arg in signature.input_arg],
        [body.get_tensor_by_name(flat[definition.ret[arg.name]]) for arg in signature.output_arg],
        [body.get_operation_by_name(op) for _, op in sorted(definition.control_ret.items())],
        {body.get_operation_by_name(n.name): at for at, n in enumerate(definition.node_def)},
    )


def is_function(graph: Graph, op_type: str) -> bool:
    """Whether ops of this type call a function by its name, as those of ``Defun`` do."""
    return graph._is_function(op_type)


def must_compile(call: Operation | NodeDef) -> bool:
    """Whether it calls a ``tf.function(jit_compile=True)``."""
    attrs = (call.node_def if isinstance(call, tf.Operation) else call).attr
    return "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b


def read_only_inputs(call: Operation) -> Sequence[int]:
    """The inputs that a call is known not to write to."""
    attrs = call.node_def.attr
    return (
        attrs["_read_only_resource_inputs"].list.i if "_read_only_resource_inputs" in attrs else ()
    )


# Control flow


def control_context(op: Operation) -> Any:
    return op._get_control_flow_context()


def loop_context(op: Operation) -> Any:
    """The innermost v1 loop around ``op``, or None."""
    context = control_context(op)
    return None if context is None else context.GetWhileContext()


def set_control_context(graph: Graph, context: Any) -> None:
    graph._set_control_flow_context(context)


@contextlib.contextmanager
def branches_keep_effects() -> Iterator[None]:
    """Makes ``tf.cond`` one op, whose branches run all their assignments, as in a function."""
    graph, was_v2 = tf.get_default_graph(), _control_flow_util.ENABLE_CONTROL_FLOW_V2
    before, graph._add_control_dependencies = graph._add_control_dependencies, True
    _control_flow_util.ENABLE_CONTROL_FLOW_V2 = True
    try:
        yield
    finally:
        graph._add_control_dependencies = before
        _control_flow_util.ENABLE_CONTROL_FLOW_V2 = was_v2


def while_loop(
    condition: Callable[..., Tensor], body: Callable[..., Any], initial: Sequence[Tensor]
) -> Any:
    """A serial v1 loop, whatever the global mode. Its body stays in the caller's graph."""
    context = _control_flow.WhileContext(parallel_iterations=1)
    try:
        return context.BuildLoop(condition, body, list(initial), None, True)
    finally:
        # A body that raises would leave the graph inside the loop.
        set_control_context(tf.get_default_graph(), context.outer_context)


def switch(data: Tensor, predicate: Tensor) -> tuple[Tensor, Tensor]:
    """``data`` on the (false, true) branch. Whatever depends on the other one does not run."""
    return _control_flow.switch(data, predicate)


def merge(branches: Sequence[Tensor]) -> Tensor:
    return _control_flow.merge(list(branches))[0]


# Keras


@contextlib.contextmanager
def one_nadam_product(optimizer: Any) -> Iterator[None]:
    """Makes Keras 2's Nadam advance its product of momenta once a step.

    It tells a step's first variable by a Python counter, which stands still in a graph.
    """

    class Counter:
        is_current = False

        def __eq__(self, _: object) -> Tensor:
            return tf.constant(self.is_current)

        def __add__(self, _: int) -> Counter:
            self.is_current = True
            return self

    before = getattr(optimizer, "_u_product_counter", None)
    if before is not None:
        optimizer._u_product_counter = Counter()
    try:
        yield
    finally:
        if before is not None:
            optimizer._u_product_counter = before


def stored_learning_rate(optimizer: Any) -> object:
    """The variable or the schedule. The public attribute gives a schedule's present value."""
    return getattr(optimizer, "_hyper", {}).get(
        "learning_rate", vars(optimizer).get("_learning_rate")
    )


def hyperparameters(optimizer: Any) -> list[Any]:
    """Those of a legacy optimizer."""
    return list(getattr(optimizer, "_hyper", {}).values())


def was_set_by_keras(variable: Any) -> bool:
    return hasattr(variable, "_assign_op")


def keras_session() -> Session | None:
    """The session that Keras 2 has opened for itself in this thread."""
    backends = (sys.modules.get(f"{package}.backend") for package in _KERAS_2_PACKAGES)
    sessions = (getattr(getattr(each, "_SESSION", None), "session", None) for each in backends)
    return next(filter(None, sessions), None)


# XLA


def xla_call(
    ops: Sequence[Operation], inputs: Sequence[Tensor], outputs: Sequence[Tensor], has_loop: bool
) -> Operation:
    """A new op that computes ``outputs`` from ``inputs`` as ``ops`` do, compiled by XLA.

    ``inputs`` lists resource handles last. Control inputs from other ops are left to the caller.
    """
    graph = tf.get_default_graph()
    definition = function_definition(function_name("mg_xla"), ops, inputs, outputs)
    definition.attr["_XlaMustCompile"].b = True
    definition.attr["_noinline"].b = True
    (defined,) = _function.from_library(function_pb2.FunctionDefLibrary(function=[definition]))
    defined.add_to_graph(graph)
    function = tf.AttrValue(func=tf.NameAttrList(name=definition.signature.name))

    def types(tensors: Sequence[Tensor]) -> Any:
        return tf.AttrValue(list={"type": [tensor.dtype.as_datatype_enum for tensor in tensors]})

    if has_loop:
        # Only under this op does TensorFlow turn v1 control flow into what XLA takes.
        values = [tensor for tensor in inputs if tensor.dtype != tf.resource]
        op_type = "XlaLaunch"
        attrs = {
            "function": function,
            "Tconstants": types([]),
            "Targs": types(values),
            "Nresources": tf.AttrValue(i=len(inputs) - len(values)),
            "Tresults": types(outputs),
        }
    else:
        op_type = "StatefulPartitionedCall"
        attrs = {
            "f": function,
            "Tin": types(inputs),
            "Tout": types(outputs),
            "_XlaMustCompile": tf.AttrValue(b=True),
        }
    call = graph.create_op(
        op_type, list(inputs), [t.dtype for t in outputs], name="xla", attrs=attrs
    )
    for result, output in zip(call.outputs, outputs):
        result.set_shape(output.shape)
    return call


def function_name(stem: str) -> str:
    """One that no function of the process has, as eager execution keeps them in one table."""
    return f"{stem}_{next(_function_numbers)}"


def function_definition(
    name: str,
    ops: Sequence[Operation],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    effects: Sequence[Operation] | None = None,
) -> Any:
    """Without ``effects`` it is for XLA: its ops lose their devices, and all assignments run."""
    definition = function_pb2.FunctionDef(signature={"name": name, "is_stateful": True})
    names = {}
    for index, tensor in enumerate(inputs):
        names[tensor.name] = f"input_{index}"
        definition.signature.input_arg.add(
            name=f"input_{index}", type=tensor.dtype.as_datatype_enum
        )
    for op in ops:
        tensors = iter(op.outputs)
        for arg in op.op_def.output_arg:
            count = op.get_attr(arg.number_attr) if arg.number_attr else 1
            if arg.type_list_attr:
                count = len(op.get_attr(arg.type_list_attr))
            for index in range(count):
                names[next(tensors).name] = f"{op.name}:{arg.name}:{index}"
    members = set(ops)
    for op in ops:
        node = definition.node_def.add(name=op.name, op=op.type)
        node.input.extend(names[tensor.name] for tensor in op.inputs)
        node.input.extend(f"^{before.name}" for before in op.control_inputs if before in members)
        for key, value in op.node_def.attr.items():
            if not key.startswith("_") or (effects is not None and key != "_class"):
                node.attr[key].CopyFrom(value)
        node.device = "" if effects is None else op.device
        if (is_stateful(op) and not op.outputs) if effects is None else op in effects:
            key = f"effect_{len(definition.control_ret)}"
            definition.signature.control_output.append(key)
            definition.control_ret[key] = op.name
    for index, tensor in enumerate(outputs):
        definition.signature.output_arg.add(
            name=f"output_{index}", type=tensor.dtype.as_datatype_enum
        )
        definition.ret[f"output_{index}"] = names[tensor.name]
    return definition


# Data


def is_dataset(value: Any) -> bool:
    return isinstance(value, _datasets.DatasetV2)


def graph_of_dataset(dataset: Any) -> Graph | None:
    """None for one that was made eagerly."""
    variant = dataset._variant_tensor
    return None if hasattr(variant, "numpy") else variant.graph


def dataset_handle(dataset: Any) -> Tensor:
    return dataset._variant_tensor


def iterator_handle(iterator: Any) -> Tensor:
    return iterator._iterator_resource


def restart_on(iterator: Any, dataset: Any) -> Operation:
    """An op that starts ``iterator`` on ``dataset``, with that one's options."""
    dataset = dataset._apply_options() if hasattr(dataset, "_apply_options") else dataset
    return tf.raw_ops.MakeIterator(
        dataset=dataset_handle(dataset), iterator=iterator_handle(iterator)
    )


def is_spec(value: Any) -> bool:
    return isinstance(value, (tf.TensorSpec, tf.SparseTensorSpec, tf.RaggedTensorSpec))


def traits(value: Any) -> tuple[Any, Any, int]:
    """The shape, dtype and ragged rank of any kind of tensor, or of its spec."""
    if isinstance(value, tf.RaggedTensorSpec):  # TensorFlow 1.15 has no public names for these
        return value._shape, value._dtype, value._ragged_rank
    return value.shape, value.dtype.base_dtype, getattr(value, "ragged_rank", 0)


@contextlib.contextmanager
def extending(graph: Graph) -> Iterator[None]:
    """Builds in ``graph``, outside all scopes, even if it is finalized."""
    with _extension_lock:
        was_finalized = graph.finalized
        graph._unsafe_unfinalize()
        try:
            with graph.as_default(), outside_scopes(graph):
                yield
        finally:
            if was_finalized:
                graph.finalize()


# Sessions


def plain_session(sess: Session) -> Session:
    """The session under a ``MonitoredSession``, whose runs trigger no hook."""
    if hasattr(sess, "run_step_fn"):
        return sess._tf_sess()
    return sess


@contextlib.contextmanager
def noting_use(sess: Session, note: Callable[[], None]) -> Iterator[None]:
    """Calls ``note`` before each run of this one session, in the thread that makes the run."""
    with _extension_lock:
        notes = sess.__dict__.setdefault("multigpu_watchers", [])
        if not notes:
            sess.__class__ = _watched(type(sess))  # type: ignore[arg-type]
        notes.append(note)
    try:
        yield
    finally:
        with _extension_lock:
            notes.remove(note)
            if not notes:
                sess.__class__ = type(sess).__base__


@functools.lru_cache(None)
def _watched(kind: type) -> type:
    """Runs, callables and partial runs have in common only that they read this attribute."""

    def get(sess: Session) -> object:
        for note in tuple(sess.multigpu_watchers):
            note()
        return sess.__dict__["_session"]

    handle = property(get, lambda sess, value: sess.__dict__.update(_session=value))
    return type(kind.__name__, (kind,), {"_session": handle, "__module__": kind.__module__})


def has_open_session(graph: Graph) -> bool:
    sessions = (each for each in gc.get_objects() if issubclass(type(each), _session.BaseSession))
    return any(sess.graph is graph and not sess._closed for sess in sessions)


def is_closed(sess: Session) -> bool:
    if hasattr(sess, "run_step_fn"):
        return sess._is_closed()
    return getattr(sess, "_closed", False)


def runs_unobserved(sess: Session) -> bool:
    """False for sessions whose hooks, debuggers or subclasses must see every ``run``."""
    run = getattr(sess.run, "__func__", None)
    is_plain = getattr(run, "__module__", None) == _session.__name__
    return is_plain or getattr(run, "may_be_bypassed", False)


def pool_sizes(sess: Session) -> list[int]:
    """The threads of each pool that a run can name. A server chooses its own."""
    has_own = sess._config and not sess.sess_str
    return (
        [each.num_threads for each in sess._config.session_inter_op_thread_pool] if has_own else []
    )


def compile_run(
    sess: Session, fetches: Any, feeds: Sequence[Tensor], pool: int = 0
) -> Callable[[Sequence[Any]], Any]:
    """``sess.run`` for fixed fetches and feeds, less most of its Python cost.

    The result takes one array per feed, each of the feed's own dtype.
    """
    handler = _session._FetchHandler(sess.graph, fetches, {})
    options = config_pb2.CallableOptions(
        feed=[tensor.name for tensor in feeds],
        fetch=[tensor.name for tensor in handler.fetches()],
        target=[op.name for op in handler.targets()],
        run_options=tf.RunOptions(inter_op_thread_pool=pool),
    )
    if set(options.feed) & set(options.fetch):
        return lambda values: sess.run(fetches, dict(zip(feeds, values)))
    call = sess._make_callable_from_options(options)
    if hasattr(sess, "explained"):  # a group's session names the rank behind a failure
        call = sess.explained(call)

    def fast(values: Sequence[Any]) -> Any:
        if sess._closed:
            raise RuntimeError("Attempted to use a closed Session.")
        return handler.build_results(sess, call(*values))

    return fast


def checkpoints_to_keep(saver: Any) -> int | None:
    """A saver's ``max_to_keep``; 0 and None both mean all."""
    return saver.saver_def.max_to_keep if saver.saver_def is not None else saver._max_to_keep


def saves_other_graph(saver: Any, graph: Graph) -> bool:
    saved = [each for each in _nest.flatten(saver._var_list or []) if hasattr(each, "initializer")]
    return any(hasattr(each.initializer, "graph") and each.graph is not graph for each in saved)
