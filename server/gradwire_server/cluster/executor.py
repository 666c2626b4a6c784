"""Runs the engine's distributed work (training shards, batches, chains and multi-start searches) as Ray tasks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from gradwire_engine.core.caching import Cache
from gradwire_engine.core.cancellation import NEVER_CANCELLED, POLL_SECONDS, CancelToken
from gradwire_engine.core.context import current_context, require_blocking
from gradwire_engine.core.errors import BusyError, GradwireError
from gradwire_engine.core.limits import UNLIMITED, Limits
from gradwire_engine.model import snapshot
from gradwire_engine.model.model import Backend, Model

R = TypeVar("R")

_MAX_PENDING_TASKS_PER_CORE = 4  # a host's later work queues behind these, so they must be few
_MAX_TASK_RETRIES = 20  # bounded, since the task itself may be what kills its worker

# The state of a Ray worker process: the last two objects that it fetched, and the thread that does its work.
_fetched = Cache[str, object](2)
_work_thread = ThreadPoolExecutor(1, "gradwire-task")


class RayExecutor:
    """The `RemoteExecutor` of a cluster. Each of its tasks takes one core."""

    @property
    def size(self) -> int:
        return int(ray.cluster_resources().get("CPU", 0))

    def put(self, value: object) -> object:
        # Ray fetches a bare reference for every task. Inside a list, a worker can fetch it once and cache it.
        return [ray.put(value)]

    def map(
        self, function: Callable[[Any, Any, Any], R], handle: object, common: object, tasks: Sequence[object]
    ) -> Iterator[R]:
        limits = current_context().limits
        common_reference = ray.put(common)
        max_pending = _MAX_PENDING_TASKS_PER_CORE * max(1, self.size)
        pending = deque[Any]()
        try:
            for task in tasks:
                pending.append(_TASK.remote(function, limits, handle, common_reference, task))
                if len(pending) >= max_pending:
                    yield _task_result(pending.popleft())
            while pending:
                yield _task_result(pending.popleft())
        finally:
            for reference in pending:
                ray.cancel(reference)


def get_cancellable(reference: Any) -> Any:
    """Return `ray.get(reference)`. If the current call is cancelled meanwhile, cancel the remote work too."""
    try:
        while True:
            require_blocking()
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=POLL_SECONDS)
    except RayError:
        raise
    except BaseException:
        ray.cancel(reference)
        raise


def register_model_serializer() -> None:
    """Make Ray send a `Model` as its snapshot, without its caches and compiled programs."""
    ray.util.register_serializer(Model, serializer=_serialize_model, deserializer=_deserialize_model)


def _serialize_model(model: Model) -> tuple[Any, ...]:
    return snapshot.header_fields(model), [*map(snapshot.part_nodes, model.graph.parts)], snapshot.named_arrays(model)


def _deserialize_model(serialized: tuple[Any, ...]) -> Model:
    header, parts, arrays = serialized
    # Ray would report a cancellation during unpickling as a failure of its own.
    with current_context().derive(limits=UNLIMITED, token=NEVER_CANCELLED):
        return snapshot.restore(snapshot.Header.read(header), parts, arrays, Backend())


def _task_result(reference: Any) -> Any:
    try:
        result = get_cancellable(reference)
    except RayTaskError:
        raise
    except RayError as error:
        raise BusyError(f"Ray could not get the work done: {type(error).__name__}") from error
    if isinstance(result, GradwireError):
        raise result
    return result


def _run_task(
    function: Callable[[Any, Any, Any], object], limits: Limits, handle: Any, common: object, task: object
) -> object:
    """Run one task on a Ray worker. A `GradwireError` is returned, not raised, since Ray would wrap it."""
    [reference] = handle
    key = reference.hex()
    if (shared := _fetched.get(key)) is None:
        _fetched[key] = shared = ray.get(reference)
    context = current_context().derive(limits=limits, token=CancelToken())

    def run() -> object:
        try:
            with context:
                return function(shared, common, task)
        except GradwireError as error:
            return error

    # Ray cancels a task by interrupting this thread, which would not notice inside a kernel or an unbounded wait. So
    # another thread does the work. A node that a script started in the background ignores interrupts, so this thread
    # also polls for cancellation.
    future = _work_thread.submit(run)
    ray_context = ray.get_runtime_context()
    try:
        while not (wait([future], POLL_SECONDS).done or ray_context.is_canceled()):
            pass
    finally:
        context.token.cancel()
    return future.result()


_TASK = ray.remote(num_cpus=1, max_retries=_MAX_TASK_RETRIES)(_run_task)
