"""How the ranks of one save or restore agree: each reports to rank 0, which decides and answers each.

So what any other rank sends and receives does not grow with their number. They use the process group's key-value
store and not its collectives: that works from a background thread, needs no device, and can say which rank is missing.
"""

import os
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from shardwise.base.wire import Refusal
from shardwise.errors import CheckpointError, DeadlineError, ShardwiseError, StoreError, listed

_LONGEST_POLL_SECONDS = 0.05
_operations: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()

Result = TypeVar("Result")
Answer = TypeVar("Answer")


class _Message(msgspec.Struct, Generic[Result]):
    failure: Refusal | None
    result: Result | None


class _Attempt(NamedTuple):
    result: Any = None
    failure: Exception | None = None


class Peers:
    def __init__(self, group: dist.ProcessGroup | None, timeout: float) -> None:
        """Every rank makes one for each operation, in the same order."""
        group = group or (dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)
        self.rank, self.size = (group.rank(), group.size()) if group else (0, 1)
        self._timeout, self._round = timeout, 0
        if group and self.size > 1:
            _operations[group] = _operations.get(group, 0) + 1
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps its store over restarts
            self._store = PrefixStore(f"shardwise/{restarts}/{_operations[group]}", group.get_group_store())

    def consult(
        self,
        work: Callable[[], Result],
        kind: type[Result],
        decide: Callable[[list[Result]], Sequence[Answer]],
        answer_kind: type[Answer],
    ) -> Answer:
        """Every rank does `work`. From all the results, `decide` makes on rank 0 an answer for each rank.

        If either fails on any rank, this fails on all.
        """
        ours = _attempt(work)
        self._round += 1
        try:
            answer = self._lead(ours, kind, decide) if self.rank == 0 else self._follow(ours, answer_kind)
        except dist.DistError as error:
            raise CheckpointError(f"lost the other ranks: {error}") from None
        if failure := ours.failure or answer.failure:
            raise failure
        return answer.result  # type: ignore[no-any-return]

    def agree(self, work: Callable[[], Result]) -> Result:
        """This rank's result of `work`, once it has succeeded on all."""
        ours: list[Result] = []
        self.consult(lambda: ours.append(work()), NoneType, lambda results: results, NoneType)
        return ours[0]

    def _lead(self, ours: _Attempt, kind: Any, decide: Callable[[list[Any]], Sequence[Any]]) -> _Attempt:
        others = range(1, self.size)
        reports = [ours]
        if others:
            self._store.set(self._report_key(0), "")  # only so that nobody takes this rank for late
            keys = list(map(self._report_key, others))
            if not self._appear(keys) and (late := self._lateness()):
                self._answer([_Attempt(failure=late)] * len(others))
                raise late
            reports += [_decode(each, kind) for each in self._store.multi_get(keys)]
        failed = next((each for each in reports if each.failure), None)
        decided = failed or _attempt(lambda: decide([each.result for each in reports]))
        answers = [decided] * self.size if decided.failure else [_Attempt(each) for each in decided.result]
        if others:
            self._answer(answers[1:])
            self._wait_until_read()
        return answers[0]

    def _follow(self, ours: _Attempt, answer_kind: Any) -> _Attempt:
        report, key = self._report_key(self.rank), self._answer_key(self.rank)
        self._store.set(report, self._encode(ours))  # type: ignore[arg-type]
        if not self._appear([key]):
            if (late := self._lateness()) and not self._store.check([key]):
                raise late
            if not self._appear([key]):  # the last rank may have come just in time
                raise DeadlineError(f"rank 0 did not answer within {self._timeout:g} s")
        answer = _decode(self._store.get(key), answer_kind)
        self._store.delete_key(report)
        self._store.delete_key(key)
        self._store.add(f"{self._round}/read", 1)
        return answer

    def _answer(self, answers: Sequence[_Attempt]) -> None:
        keys = [self._answer_key(rank) for rank in range(1, self.size)]
        self._store.multi_set(keys, list(map(self._encode, answers)))  # type: ignore[attr-defined]

    def _wait_until_read(self) -> None:
        """Rank 0 may host the store, so it must not return, and perhaps exit, before the others have read."""
        key = f"{self._round}/read"
        self._poll(lambda: self._store.add(key, 0) >= self.size - 1)
        self._store.delete_key(key)
        self._store.delete_key(self._report_key(0))

    def _lateness(self) -> DeadlineError | None:
        late = [rank for rank in range(self.size) if not self._store.check([self._report_key(rank)])]
        return DeadlineError(f"rank {listed(late)} did not take part within {self._timeout:g} s") if late else None

    def _appear(self, keys: list[str]) -> bool:
        return self._poll(lambda: self._store.check(keys))

    def _poll(self, has_happened: Callable[[], bool]) -> bool:
        """False if the time runs out first."""
        started = time.monotonic()
        while not has_happened():
            if (waited := time.monotonic() - started) > self._timeout:
                return False
            time.sleep(min(_LONGEST_POLL_SECONDS, 2e-4 + waited / 20))
        return True

    def _report_key(self, rank: int) -> str:
        return f"{self._round}/from/{rank}"

    def _answer_key(self, rank: int) -> str:
        return f"{self._round}/to/{rank}"

    def _encode(self, attempt: _Attempt) -> bytes:
        result, failure = attempt
        known = failure if isinstance(failure, ShardwiseError) else CheckpointError(f"rank {self.rank}: {failure!r}")
        return zlib.compress(msgspec.msgpack.encode(_Message(Refusal.of(known) if failure else None, result)), 1)


def _attempt(work: Callable[[], object]) -> _Attempt:
    try:
        return _Attempt(work())
    except StoreError as error:
        return _Attempt(failure=CheckpointError(str(error)))
    except OSError as error:
        return _Attempt(failure=CheckpointError(f"{error.filename or 'a checkpoint file'}: {error.strerror}"))
    except Exception as error:
        return _Attempt(failure=error)


def _decode(stored: bytes, kind: Any) -> _Attempt:
    message = msgspec.msgpack.decode(zlib.decompress(stored), type=_Message[kind])
    return _Attempt(message.result, message.failure.error() if message.failure else None)
