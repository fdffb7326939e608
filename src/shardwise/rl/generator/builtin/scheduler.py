"""The decoding loop: a prompt is read once for its samples, a finished row leaves, and another takes its place."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.errors import RunError
from shardwise.rl.generator.builtin.routes import RouteRecorder
from shardwise.rl.generator.builtin.sampling import LIKELIEST, SIZE, Start
from shardwise.rl.generator.engine import NO_TOKENS, Output, first_to_report
from shardwise.rl.generator.text import first_stop
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.records.arrays import Ids, as_ids, as_reals
from shardwise.rl.records.choices import Experts, NucleusLog
from shardwise.rl.records.packing import Indices
from shardwise.rl.records.requests import Request, StopReason


class Room(NamedTuple):
    """What a decoder is asked to hold."""

    rows: int
    tokens: int  # in the longest of them
    most_rows: int  # that it will ever be asked for
    prefixes: bool = False  # whether it will be asked to `remember`


class Reading(NamedTuple):
    """How a decoder read the tokens of a start that it admitted."""

    places: Indices  # of its last tokens, among all that went through the model
    earlier: bytearray | None = None  # if it took the others from a kept prefix, the experts that came with that


class Decoder(Protocol):
    """Holds rows. `admit` and `advance` return what `sampling.choose` does, and neither waits for the device."""

    rotary: Rotary
    readings: list[Reading]  # for each start of the last `admit`

    def begin(self, room: Room, *, growing: bool = False) -> int:
        """Drop any rows, and make that room; with some to spare if `growing`. Returns how many rows it can hold."""

    def is_too_small_for(self, room: Room) -> bool:
        """Whether it must `begin` again to give that room, as far as memory allows."""

    def takes(self, joining: list[Start], start: Start) -> bool:
        """Whether `start` can be admitted now, together with those."""

    def admit(self, starts: list[Start]) -> Tensor:
        """Give each a new last row, and its first token."""

    def advance(self) -> Tensor:
        """Give every row a token."""

    def remember(self, row: int, start: Start) -> None:
        """Keep what a row has read, if it can, for a later one that starts alike. It has read all but the last."""

    def keep(self, rows: list[int]) -> list[int]:
        """Drop the other rows. Returns these in the order that they now have."""

    def end(self) -> None:
        """There are no more rows: let go of what later ones will not need."""

    def forget(self) -> None:
        """The weights change: drop what it was asked to remember."""

    def release(self) -> None:
        """Let go of the rows' memory, and of anything that knows where the weights are."""


@dataclass(eq=False)
class _Sequence:
    id: int
    request: Request
    turn: int | None
    response: list[int]  # with the tokens that it had when it was added
    logprobs: list[float] = field(default_factory=list)  # of those since
    stop_reason: StopReason | None = None
    aborted: bool = False
    row_ends_at: int = 0  # the length of the response at which it must leave its row
    nuclei: NucleusLog = field(default_factory=NucleusLog)  # of the tokens since it was added
    experts: bytearray = field(default_factory=bytearray)  # that first read each token, also the prompt's

    def start(self) -> Start:
        request = self.request
        tokens = np.concatenate([request.prompt, as_ids(self.response)]) if self.response else request.prompt
        return Start(request, tokens, reuses=self.turn is not None, experts=self.experts)

    def output(self, experts: Experts | None) -> Output:
        sampling, begun = self.request.sampling, len(self.response) - len(self.logprobs)
        nuclei = self.nuclei.nuclei() if sampling.keeps_nuclei else None
        reported = experts[first_to_report(self.request, begun) :] if experts is not None and sampling.trained else None
        new = as_ids(self.response[begun:])
        return Output(self.id, new, as_reals(self.logprobs), self.stop_reason, nuclei, reported)


class _Launched(NamedTuple):
    """Work that the device has been given, and whose results the host has not read."""

    sequences: list[_Sequence]
    drawn: Tensor  # [numbers, rows, steps]
    experts: Tensor | None = None  # [rows, steps, ...]; or with `readings`, [tokens, ...]
    readings: list[Reading] | None = None


class Scheduler:
    """The host's side of a decoder's rows, with the methods of an `Engine` that concern replies."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Any,
        most_rows: int,
        tokens_a_read: int = 1,
        routes: RouteRecorder | None = None,
    ) -> None:
        """The device takes up to `tokens_a_read` steps before the host looks at their tokens."""
        self.decoder, self._tokenizer, self._routes = decoder, tokenizer, routes
        self._most_rows, self._tokens_a_read = most_rows, tokens_a_read
        self.capacity = self._rows = most_rows  # what memory would hold, and what the decoder holds now
        self._sequences: dict[int, _Sequence] = {}  # that have not been given back
        self._added: list[list[_Sequence]] = []  # since the last step; these and the next two are groups with one start
        self._under_way: deque[list[_Sequence]] = deque()  # later turns, and those that had to leave their rows
        self._waiting: deque[list[_Sequence]] = deque()
        self._active: list[_Sequence] = []
        self._launched: list[_Launched] = []
        self._ended: dict[int, _Sequence] = {}

    def add(self, id: int, request: Request, begun: Ids = NO_TOKENS, turn: int | None = None) -> None:
        sequence = self._sequences[id] = _Sequence(id, request, turn, begun.tolist())
        if self._added and _start_alike(self._added[-1][0], sequence):
            self._added[-1].append(sequence)
        else:
            self._added.append([sequence])

    @torch.inference_mode()
    def abort(self, id: int) -> Output:
        """Its row is freed at the next step, together with the others that are."""
        self._read_launched()
        sequence = self._sequences.pop(id)
        sequence.aborted = True
        self._ended.pop(id, None)
        self._end_if_empty()
        return sequence.output(self._experts_of(sequence))

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """On an accelerator it returns with the next tokens under way, so the device works while the caller does."""
        self._collect()
        if self._added:
            self._enqueue()
        self._launch()
        if self._tokens_a_read == 1:
            self._collect()
        ended, self._ended = self._ended, {}
        for id in ended:
            del self._sequences[id]
        self._end_if_empty()
        return [sequence.output(self._experts_of(sequence)) for sequence in ended.values()]

    def queued(self) -> list[int]:
        active = set(self._active)
        return [id for id, each in self._sequences.items() if not each.logprobs and each not in active]

    def _end_if_empty(self) -> None:
        if not self._sequences:
            self._added, self._active = [], []
            self._under_way.clear()
            self._waiting.clear()
            self.decoder.end()

    def _enqueue(self) -> None:
        """Alike lengths together. Episodes that are under way come first, while their prefixes are still kept."""
        for group in sorted(self._added, key=lambda group: len(group[0].request.prompt)):
            (self._under_way if group[0].turn or group[0].response else self._waiting).append(group)
        self._added = []
        self._make_room()

    def _make_room(self) -> None:
        """For the sequences that there are, and not for the longest that may come. Rows must leave for it to grow."""
        sequences = [each for each in self._sequences.values() if not each.stop_reason]
        if not sequences:
            return
        room = Room(
            rows=min(len(sequences), self._most_rows),
            tokens=max(len(each.request.prompt) + each.request.sampling.max_new_tokens for each in sequences),
            most_rows=self._most_rows,
            prefixes=any(each.turn is not None for each in sequences),
        )
        growing = bool(self._active)
        if growing and not self.decoder.is_too_small_for(room):
            return
        for row, sequence in enumerate(self._active):
            self._remember(row, sequence)
        self._under_way.extendleft([sequence] for sequence in reversed(self._active))
        self._active = []
        self._rows = self.decoder.begin(room, growing=growing)
        self.capacity = self._rows if self._rows < room.rows else max(self.capacity, self._rows)

    def _launch(self) -> None:
        """Queue some steps for the rows that there are, and the prompts for which there is room."""
        if self._active:
            steps = min(self._tokens_a_read, *(each.row_ends_at - len(each.response) for each in self._active))
            self._launched.append(self._advance(steps))
        while joining := self._next_to_join():
            starts = [sequence.start() for sequence in joining]
            for sequence, start in zip(joining, starts, strict=True):
                steps_alike = self.decoder.rotary.longest_alike(len(start.tokens)) - len(start.tokens)
                sequence.row_ends_at = min(start.request.sampling.max_new_tokens, start.drawn + 1 + steps_alike)
            self._launched.append(self._admit(joining, starts))
            self._active = self._active + joining

    def _advance(self, steps: int) -> _Launched:
        drawn, experts = [], []
        for _ in range(steps):
            drawn.append(self.decoder.advance())
            if self._routes:
                experts.append(self._routes.of_step(len(self._active)))
        return _Launched(self._active, torch.stack(drawn, 2), torch.stack(experts, 1) if experts else None)

    def _admit(self, joining: list[_Sequence], starts: list[Start]) -> _Launched:
        if not self._routes:
            return _Launched(joining, self.decoder.admit(starts)[:, :, None])
        drawn, experts = self._routes.of_prompts(partial(self.decoder.admit, starts))
        return _Launched(joining, drawn[:, :, None], experts, self.decoder.readings)

    def _next_to_join(self) -> list[_Sequence]:
        """Whole groups, in order, while there are rows. One that is larger than the batch goes in parts."""
        joining: list[_Sequence] = []
        starts: list[Start] = []
        while queue := self._under_way or self._waiting:
            group = [each for each in queue[0] if not each.aborted]
            part, rest = group[: self._rows], group[self._rows :]
            if part:
                if len(self._active) + len(joining) + len(part) > self._rows:
                    break
                if not self.decoder.takes(starts, start := part[0].start()):
                    break
                starts.append(start)
                joining += part
            queue.popleft()
            if rest:
                queue.appendleft(rest)
        return joining

    def _collect(self) -> None:
        """Wait for what was launched, and free the rows that are done with."""
        self._read_launched()
        staying = []
        for row, sequence in enumerate(self._active):
            if sequence.aborted:
                continue
            if sequence.stop_reason:
                self._remember(row, sequence)
            elif len(sequence.response) == sequence.row_ends_at:  # its keys are for other rotary frequencies now
                self._under_way.appendleft([sequence])
            else:
                staying.append(row)
        if len(staying) < len(self._active):
            self._active = [self._active[row] for row in self.decoder.keep(staying)]

    def _remember(self, row: int, sequence: _Sequence) -> None:
        """Only for episodes: what comes from the cache rounds differently, and other runs must repeat bit for bit."""
        if sequence.turn is not None:
            self.decoder.remember(row, sequence.start())

    def _read_launched(self) -> None:
        launched, self._launched = self._launched, []
        for sequences, on_device, routed, readings in launched:
            drawn = on_device.cpu().numpy()
            experts = None if routed is None else self._narrowed(routed)
            for row, (sequence, tokens, logprobs) in enumerate(zip(sequences, *drawn[:SIZE].tolist(), strict=True)):
                if experts is not None and readings:
                    self._note_start(sequence, readings[row], experts)
                kept = self._extend(sequence, list(map(int, tokens)), logprobs)
                if experts is not None and not readings:
                    sequence.experts += experts[row, :kept].tobytes()
                if sequence.request.sampling.keeps_nuclei:
                    _note_nuclei(sequence, tokens[:kept], drawn[:, row])

    def _narrowed(self, experts: Tensor) -> Experts:
        assert self._routes
        return experts.cpu().numpy().astype(self._routes.shape.dtype)

    def _note_start(self, sequence: _Sequence, reading: Reading, experts: Experts) -> None:
        """A sequence that had to leave its row is read again, but keeps the experts with which it has drawn."""
        read = experts[reading.places]
        reused = len(sequence.request.prompt) + len(sequence.response) - len(read)
        earlier = (reading.earlier or bytearray())[: reused * read[0].nbytes]
        assert len(earlier) == reused * read[0].nbytes
        sequence.experts += (earlier + read.tobytes())[len(sequence.experts) :]

    def _experts_of(self, sequence: _Sequence) -> Experts | None:
        if not self._routes:
            return None
        shape = self._routes.shape
        return np.frombuffer(bytes(sequence.experts), shape.dtype).reshape(-1, *shape.of_a_token)

    def _extend(self, sequence: _Sequence, tokens: list[int], logprobs: list[float]) -> int:
        """Returns how many tokens it took: what the device drew after the sequence's end is dropped."""
        sampling, response, before = sequence.request.sampling, sequence.response, len(sequence.response)
        response += tokens
        stop = first_stop(self._tokenizer, response, before, sampling.stop)
        for length, token in enumerate(tokens, before + 1):
            if token in sampling.eos_ids:
                sequence.stop_reason = "eos"
            elif length == stop:
                sequence.stop_reason = "stop"
            elif length == sampling.max_new_tokens:
                sequence.stop_reason = "length"
            if sequence.stop_reason:
                del response[length:]
                self._ended[sequence.id] = sequence
                break
        kept = logprobs[: len(response) - before]
        if not math.isfinite(sum(kept)):
            raise RunError("the model's logits are not finite")
        sequence.logprobs += kept
        return len(kept)


def _note_nuclei(sequence: _Sequence, tokens: list[float], drawn: NDArray[np.float32]) -> None:
    """`drawn` is the sequence's own, [numbers, steps]."""
    for step, token in enumerate(tokens):
        sequence.nuclei.add(int(token), int(drawn[SIZE, step]), drawn[LIKELIEST:, step])


def _start_alike(one: _Sequence, other: _Sequence) -> bool:
    return one.request.prompt is other.request.prompt and not one.response and not other.response
