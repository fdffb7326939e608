"""Builds a worker's object in its process, and answers the driver's calls on it."""

import asyncio
import inspect
import pkgutil
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from shardwise.base import memory, threads
from shardwise.base.wire import Message
from shardwise.errors import RunError, ShardwiseError
from shardwise.rl.workers import codec
from shardwise.rl.workers import messages as m

Send = Callable[[Message], None]


class Host:
    """Plain methods run one after another. Async ones overlap, on an event loop on the main thread."""

    def __init__(self, name: str, entry: str, send: Send, failures: threads.Failures) -> None:
        self._name, self._entry, self._send, self._failures = name, entry, send, failures
        self._worker: Any = None
        self._highest = memory.Peak()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    @property
    def needs_event_loop(self) -> bool:
        """Whether the object has been built, and has public async methods."""
        return any(not name.startswith("_") for name, _ in inspect.getmembers(type(self._worker), _is_async))

    def take(self, message: m.ToWorker) -> None:
        """Answer a call, or start the task that will."""
        if isinstance(message, m.Cancel):
            if task := self._tasks.get(message.id):
                # Queued behind the task's first step: one that is cancelled before it would never answer.
                task.get_loop().call_soon_threadsafe(task.cancel)
        elif _is_async(getattr(self._worker, message.method, None)):
            work = self._answer_async(message)
            self._tasks[message.id] = threads.start_task("answer", work, errors_to=self._failures)
        else:
            self._answer(message)

    def _answer(self, call: m.Call) -> None:
        try:
            result = self._invoke(call)
            if isinstance(result, Iterator):
                for item in result:
                    self._send_item(call, item)
                result = None
            self._send_result(call, result)
        except Exception as error:
            self._send_failure(call, error)

    async def _answer_async(self, call: m.Call) -> None:
        try:
            started = self._invoke(call)
            if isinstance(started, AsyncIterator):
                async for item in started:
                    self._send_item(call, item)
                self._send_result(call, None)
            else:
                self._send_result(call, await started)
        except asyncio.CancelledError:
            self._send_failure(call, RunError(f"{self._name}: {call.method} was cancelled"))
        except Exception as error:
            self._send_failure(call, error)
        finally:
            del self._tasks[call.id]

    def _invoke(self, call: m.Call) -> Any:
        if call.method == m.SNAPSHOT:
            return self._snapshot()
        kind = pkgutil.resolve_name(self._entry)
        types = codec.types_of(getattr(kind, call.method))
        given = {name: codec.decode(raw, types.parameters[name]) for name, raw in call.arguments.items()}
        bound = types.signature.bind(None, **given)
        if call.method != m.CONSTRUCT:
            return getattr(self._worker, call.method)(*bound.args[1:], **bound.kwargs)
        self._worker = kind(*bound.args[1:], **bound.kwargs)
        return None

    def _send_item(self, call: m.Call, item: object) -> None:
        self._send(m.Item(call.id, codec.encode(item), self._take_peak()))

    def _send_result(self, call: m.Call, result: object) -> None:
        self._send(m.Answer(call.id, codec.encode(result), None, self._take_peak()))

    def _send_failure(self, call: m.Call, error: Exception) -> None:
        failure = m.Failure.of(self._explain(error), self._name)
        self._send(m.Answer(call.id, codec.encode(None), failure, self._take_peak()))

    def _explain(self, error: Exception) -> ShardwiseError:
        if memory.is_exhausted(error):
            self._take_peak()
            return RunError(f"{self._name} ran out of memory: {error}\n{self._snapshot()}")
        if isinstance(error, ShardwiseError):
            return error
        return RunError(f"{self._name} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")

    def _take_peak(self) -> memory.Peak:
        peak = memory.take_peak()
        self._highest = self._highest.higher(peak)
        return peak

    def _snapshot(self) -> str:
        if not hasattr(self._worker, "memory_holders"):
            return ""
        return memory.format_snapshot(
            self._name, self._worker.memory_holders(), self._highest, *self._worker.memory_remainder
        )


def _is_async(method: object) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
