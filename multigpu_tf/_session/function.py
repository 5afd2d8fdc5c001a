"""``function``: spreads a TensorFlow 2 step.

The step is called from within a second ``tf.function``, and that call is pointed at the towers. So
tracing, new variables and arguments are all TensorFlow's own business.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import time
from typing import Callable, Sequence, TypeVar

from multigpu_tf._compile import inputs as finding
from multigpu_tf._compile.ir import Node
from multigpu_tf._compile.options import Passes
from multigpu_tf._reduce.peers import Peers, peers_of
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._session import settings as options
from multigpu_tf._session import spreading
from multigpu_tf._session.mirror import Edits, Mirror
from multigpu_tf._session.settings import Settings, usage
from multigpu_tf._session.spreading import NotSpread
from multigpu_tf._tf import compat, functions, walk
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Operation, Variable, tf
from multigpu_tf._tf.devices import Devices
from multigpu_tf._tf.functions import Function
from multigpu_tf._tf.sessions import OWN_PREFIX, Run

T = TypeVar("T")
_log = logging.getLogger("multigpu_tf")
call_plainly = Function.__call__


def function(
    fn: Callable[..., T] | None = None,
    *,
    devices: Devices = None,
    jit: bool | None = None,
    precision: str | None = None,
) -> Callable[..., T]:
    """``tf.function`` for a step whose arguments, or whose iterator, hold a batch.

    Use it as a call or as a decorator. Variables and an optimizer's slots may be made on the first
    call. Under a gradient tape, or within another function, it is a plain ``tf.function``.

    >>> def step(x):
    ...     with tf.GradientTape() as tape:
    ...         loss = tf.reduce_mean(w * x)
    ...     return w.assign_sub(tape.gradient(loss, w))
    >>> with tf.init_scope():  # doctest: +SKIP
    ...     w = tf.Variable(1.0)
    ...     float(mg.function(step, devices=2)(data["x"]))
    -2.0

    Args:
        fn: the step.
        devices: a count or a list of names; by default those of ``enable``, or every GPU. Logical
            CPU devices can be made only before TensorFlow runs its first op.
        jit: whether to compile each device's stretches of ops with XLA.
        precision: ``"bfloat16"`` or ``"float16"`` takes the products in that type.

    Raises:
        ValueError: a device does not exist.
    """
    settings = options.checked(devices, jit, precision, False, None)
    if compat.IS_V1:
        raise RuntimeError("function needs TensorFlow 2; on TensorFlow 1, use Session")
    if fn is None:
        return functools.partial(function, devices=devices, jit=jit, precision=precision)  # type: ignore[return-value]
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    add_cpus(devices)

    class Spreading(Function):  # a class, as each object gets its own instance of a method
        def __call__(self, *args: object, **kwargs: object) -> object:
            return call(self, options.with_defaults(settings), True, args, kwargs)

    plain = tf.function(fn)
    plain.__class__ = Spreading
    return plain


def add_cpus(devices: Devices) -> None:
    """Makes the logical CPU devices that eager execution lacks, if it has not started yet."""
    count = 1 if devices is None else options.cpus_wanted(devices, 0)
    config = tf.config.experimental
    if count > 1 and options.cpus_wanted(devices, compat.device_count("GPU")) > 1:
        cpu = config.list_physical_devices("CPU")[0]
        if len(config.get_virtual_device_configuration(cpu) or ()) < count:
            with contextlib.suppress(RuntimeError):
                parts = [config.VirtualDeviceConfiguration() for _ in range(count)]
                config.set_virtual_device_configuration(cpu, parts)


def call(
    plain: Function,
    settings: Settings,
    is_strict: bool,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> object:
    """If ``is_strict``, a missing device raises."""
    if not tf.executing_eagerly() or functions.run_eagerly():
        return call_plainly(plain, *args, **kwargs)
    known = vars(plain).setdefault("multigpu_callers", {})
    key = repr(settings)
    if key not in known:
        known[key] = _Caller(plain, settings, is_strict)
    return known[key](args, kwargs)


class _Caller:
    def __init__(self, plain: Function, settings: Settings, is_strict: bool) -> None:
        self._plain, self._passes = plain, settings.passes
        self._share: float | None = None
        self._mirror: Mirror | None = None
        self._is_asked = settings.devices is not None
        self._name = getattr(plain.python_function, "__name__", "a function")
        self._devices = self._find_devices(settings, is_strict)
        self._inner = plain
        if functions.is_compiled(plain):  # only a call within a trace can be opened up
            self._inner = functions.like(
                plain, lambda *args, **kwargs: call_plainly(plain, *args, **kwargs)
            )
        self._outer = functions.like(plain, lambda *args, **kwargs: self._traced(args, kwargs))

    def __call__(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        signature, chosen = self._plain.input_signature, self._outer
        if signature is not None and (kwargs or len(args) != len(signature)):
            with contextlib.suppress(TypeError):
                bound = inspect.signature(self._plain.python_function).bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            chosen = self._plain if kwargs or len(args) != len(signature) else chosen
        if not self._devices or tf.distribute.has_strategy():
            chosen = self._plain
        elif functions.is_recorded():
            self._explain("a gradient tape is recording it. Put the tape inside the function")
            chosen = self._plain
        self._started = time.perf_counter()
        try:
            result = call_plainly(chosen, *args, **kwargs)
        except tf.errors.OpError as error:
            if self._mirror is None or OWN_PREFIX not in error.message:
                raise
            raise self._mirror.in_programs_terms(error, with_line=True) from None
        seconds = time.perf_counter() - self._started
        usage.note_run(seconds, self._share if chosen is self._outer else None)
        return result

    def _find_devices(self, settings: Settings, is_strict: bool) -> list[str]:
        """None if there is nothing to do."""
        present = {_short(each.name) for each in tf.config.experimental.list_logical_devices()}
        gpus = sorted(
            (name for name in present if "GPU" in name), key=lambda name: (len(name), name)
        )
        wanted = settings.devices
        if wanted is None or (gpus and isinstance(wanted, int) and not is_strict):
            names = gpus[:wanted] or ["/cpu:0"]  # the program may have hidden some
        else:
            names = device_names.resolve(wanted)
        missing = [name for name in names if _short(name) not in present]
        if missing:
            problem = (
                f"there is no device {missing[0]!r}. Logical CPU devices must be asked for before "
                "TensorFlow runs its first op"
            )
            if is_strict:
                raise ValueError(problem)
            self._explain(problem)
            return []
        if not peers_of(settings.group).is_alone:
            self._explain("only sessions' runs are shared among ranks")
            return []
        usage.note_devices(names)
        if settings.check:
            usage.note_reason("check covers sessions' runs, and not tf.function.")
        return [] if self._is_idle_on(names) else names

    def _is_idle_on(self, devices: Sequence[str]) -> bool:
        """Whether the function would run there just as it does anyway."""
        is_plain = self._passes == Passes()
        return len(devices) == 1 and is_plain and device_names.is_default(devices[0])

    def _traced(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        with walk.recording_ops() as ops:
            result = call_plainly(self._inner, *args, **kwargs)
        calls = [op for op in ops if op.type.endswith("PartitionedCall")]
        try:
            if calls:
                self._spread(calls[-1])
        except NotSpread as reason:
            if str(reason):
                self._explain(str(reason))
        except Exception as error:
            self._explain(f"building failed: {error!r}")
        self._started = time.perf_counter()  # tracing is no part of the work
        return result

    def _spread(self, call: Operation) -> None:
        trace = functions.trace_of(call)
        if functions.is_distributed(trace) or spreading.has_own_towers(
            trace.graph.get_operations()
        ):
            raise NotSpread
        handles = {t.op: trace.variables[t.name] for t in trace.inputs if t.name in trace.variables}
        mirror = Mirror(trace.graph, lambda op: False, Edits())
        mirror.update({op: _variable_node(op, variable) for op, variable in handles.items()})
        trained = set(map(id, trace.trained))
        mirror.collect(
            tf.GraphKeys.TRAINABLE_VARIABLES, [p for p in handles.items() if id(p[1]) in trained]
        )
        feeds = tuple(tensor for tensor in trace.inputs if tensor.op not in handles)
        run = mirror.of_run(Run(tuple(trace.outputs), tuple(trace.effects), feeds))
        shapes = [None if t.shape.ndims is None else t.shape.as_list() for t in feeds]
        with mirror.graph.as_default():
            survey = spreading.Survey(run, shapes)
            rows, devices = spreading.find_rows(survey, len(self._devices), _mark), self._devices
            if not (survey.trains and self._is_asked):
                count = rows.towers_that_pay(survey, shapes, devices)
                _log.info("The function %r runs on %s.", self._name, count.why)
                devices = devices[: count.towers]
            if self._is_idle_on(devices):
                raise NotSpread
            spread = spreading.build(
                survey, rows.inputs, Variables(devices), Peers(), self._passes, _mark
            )
        inputs = [mirror[tensor] for tensor in trace.inputs]
        outputs, effects = spread.run.fetches, spread.run.targets
        ops = finding.needed_by([*outputs, *effects]) - {tensor.op for tensor in inputs}
        functions.retarget(call, sorted(ops, key=compat.op_number), inputs, outputs, effects)
        self._mirror = mirror
        self._share = rows.plan.share if devices[1:] else None

    def _explain(self, reason: str) -> None:
        usage.note_reason(f"The function {self._name!r} stays on one device, as {reason}.")


def _mark(ordered: Sequence[Node]) -> None:
    """A seeded op that runs once draws the numbers that it would have."""
    for node in ordered:
        node.is_drawn_once = node.is_stateful and walk.is_seeded(node.definition) and not node.frame


def _short(device: str) -> str:
    spec = device_names.parse(device)
    return f"/device:{spec.device_type}:{spec.device_index}"


def _variable_node(argument: Operation, variable: Variable) -> tf.NodeDef:
    """Replaces the argument that holds the handle, so that the compiler sees a variable."""
    attrs = {"dtype": variable.dtype, "shape": variable.shape, "shared_name": argument.name}
    node = compat.node_def("VarHandleOp", argument.name, attrs)
    node.device = _short(variable.device)
    return node
