"""The decoder for a model that takes packed rows. Every row has its own length, so rows can join at any time."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import psutil
import torch
import xxhash
from torch import Tensor

from shardwise.rl.generator.builtin import noise
from shardwise.rl.generator.builtin.prefixes import NOTHING_KNOWN, Known, Memory, Prefixes, pack_after
from shardwise.rl.generator.builtin.sampling import MOST_DRAWN, DrawRules, Start, streams_for
from shardwise.rl.generator.builtin.scheduler import Reading, Room
from shardwise.rl.generator.builtin.slots import SPARE_TOKENS, Slots, has_kernel, layers_of
from shardwise.rl.generator.builtin.states import RecurrentStates, bytes_a_row
from shardwise.rl.model import packed
from shardwise.rl.model.recurrence import DeltaState
from shardwise.rl.model.rotary import Regimes, Rotary, regimes_of
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.packing import Line, Row
from shardwise.rl.records.requests import Request, Sampling
from shardwise.weights import device
from shardwise.weights.device import graphs, shortcuts

_PREFILL_TOKENS = 8192
_ACTIVATIONS_A_TOKEN = 64  # in hidden states: the most that one layer holds while it reads a prompt
_SAMPLING_BYTES_AN_ID = 96  # for each row: sorted fp32 logits, in the allocator's pools of two streams and the graphs
_USABLE_MEMORY = 0.9
_PREFIXES_OF_A_DEVICE, _PREFIXES_OF_A_HOST = 1 / 4, 1 / 16  # of the usable memory, and of all RAM
_GRAPHS = "CUDA graphs"

# The state of a row is a column of one table on the device. A column of zeros is a row that only fills up a bucket.
_TOKEN, _LENGTH, _POSITION, _IN_USE, _REGIME, _KIND, _STREAM = range(7)

log = logging.getLogger(__name__)


class SlotDecoder:
    """Its step has fixed shapes and addresses, and takes nothing from the host, so a graph can replay it."""

    def __init__(
        self, model: Any, vision: Vision, rotary: Rotary, *, memory: int | None = None, longest: int = 0
    ) -> None:
        """With the weights it holds at most `memory` bytes. It expects no sequence of more than `longest` tokens."""
        self._model, self._vision, self._on, self.rotary = model, vision, model.device, rotary
        self._memory, self._longest = memory, longest
        self._layers, self._recurrent = layers_of(model, self._on)
        self._state_bytes = bytes_a_row(self._recurrent)
        hidden_size = model.config.get_text_config().hidden_size
        self._activations = _ACTIVATIONS_A_TOKEN * hidden_size * model.dtype.itemsize  # bytes
        self._lengths: list[int] = []  # the host's copy
        self._kinds: list[int] = []  # the numbers of their rules; likewise
        self._rules = DrawRules()
        self.readings: list[Reading] = []
        self.prefixes = Prefixes()
        self._keeps_prefixes = False  # once asked to, it leaves memory for them
        self._weights: list[int] = []  # the addresses that the graphs read
        self._short_of_memory = self._told_of_memory = False
        self.slots: Slots | None = None
        self.states: RecurrentStates | None = None
        self._recorder: graphs.Recorder | None = None
        self._recorded: dict[tuple[int, int, frozenset[int]], graphs.Step] = {}
        self.uses_kernel = has_kernel(self._layers, self._on)
        self.uses_graphs = graphs.available(self._on)
        if self.uses_graphs:
            self._try_graphs()

    @property
    def nbytes(self) -> int:
        """Of its rows."""
        return sum(each.nbytes for each in (self.slots, self.states) if each)

    def begin(self, room: Room, *, growing: bool = False) -> int:
        too_long_to_be_enough = self.slots and self._short_of_memory and self.slots.tokens > self._rounded(room.tokens)
        if self.is_too_small_for(room) or too_long_to_be_enough:
            self._make_slots(room, growing=growing)
        assert self.slots
        self.slots.forget()
        self._lengths, self._kinds = [], []
        self._state.zero_()
        weights = [tensor.data_ptr() for tensor in chain(self._model.parameters(), self._model.buffers())]
        if weights != self._weights:
            self._drop_graphs()
            self._weights = weights
        return min(self.slots.rows, room.most_rows)

    def is_too_small_for(self, room: Room) -> bool:
        if not self.slots or self.slots.tokens < room.tokens or (room.prefixes and not self._keeps_prefixes):
            return True
        return self.slots.rows < room.rows and not self._short_of_memory

    def takes(self, joining: list[Start], start: Start) -> bool:
        distinct = {each.tokens.tobytes(): len(each.tokens) for each in (*joining, start)}
        for_states = len(distinct) * self._state_bytes // self._activations  # each may leave a copy to keep
        return not joining or sum(distinct.values()) + for_states <= _PREFILL_TOKENS

    def admit(self, starts: list[Start]) -> Tensor:
        known = [self._find(start) for start in starts]
        row, distinct, images = self._pack(starts, known)
        inputs, following = packed.inputs_for(self._model, row, self._on, self._vision, images)
        known_tokens = sum(each.length for each in distinct)
        self.readings = [
            Reading(path[each.length :] - known_tokens, each.memory.experts)
            for path, each in zip(row.paths, known, strict=True)
        ]
        first = len(self._lengths)
        self._lengths += map(len, row.paths)
        self._kinds += [self._rules.number(start.request.sampling) for start in starts]
        lengths = {
            line: length for line, start in enumerate(starts) if (length := self._length_to_keep(start, known[line]))
        }
        logits, kept_states = self._read_prompts(row, distinct, inputs, first, lengths)
        for line, length in lengths.items():
            self._keep_prefix(first + line, starts[line], length, length, kept_states.get(line))

        state = torch.zeros(_STREAM + noise.WORDS, len(starts), dtype=torch.int64)
        state[_LENGTH] = torch.tensor(self._lengths[first:])
        state[_POSITION] = torch.tensor(following)
        state[_IN_USE] = 1
        state[_REGIME] = torch.tensor([line.regime for line in row.lines])
        state[_KIND] = torch.tensor(self._kinds[first:])
        state[_STREAM:] = streams_for(starts, logits)
        state = device.upload(state, self._on)
        drawn = self._rules.choose(logits, state[_STREAM:], state[_KIND], set(self._kinds[first:]))
        state[_TOKEN] = drawn[0]
        self._state[:, first : len(self._lengths)] = state
        return drawn

    def advance(self) -> Tensor:
        assert self.slots
        rows = min(self._bucket(len(self._lengths)), self.slots.rows)
        reach = 0  # the kernel goes by each row's own length
        if not self.uses_kernel:
            reach = min(self._bucket(max(self._lengths) + 1), self.slots.tokens)
            self.slots.clear_up_to(reach)
        self._replayable(rows, reach)()
        self._lengths = [length + 1 for length in self._lengths]
        return self._drawn[: self._rules.height(self._kinds), : len(self._lengths)].clone()

    def remember(self, row: int, start: Start) -> None:
        if len(start.tokens) > 1 and self._holds_every_token(start.request):
            self._keep_prefix(row, start, len(start.tokens) - 1, _end_of_images(start.request))

    def keep(self, rows: list[int]) -> list[int]:
        """The last rows move into the gaps, so the others are not copied."""
        assert self.slots
        gaps, last = sorted(set(range(len(rows))) - set(rows)), [row for row in rows if row >= len(rows)]
        order = list(range(len(rows)))
        for gap, row in zip(gaps, last, strict=True):
            order[gap] = row
            self.slots.move(row, gap, self._lengths[row])
            if self.states:
                self.states.move(row, gap)
        if gaps:
            self._state[:, : len(order)] = self._state.index_select(1, device.upload(torch.tensor(order), self._on))
        self._state[:, len(order) :].zero_()
        self._lengths = [self._lengths[row] for row in order]
        self._kinds = [self._kinds[row] for row in order]
        return order

    def end(self) -> None:
        """Slots are worth keeping only for their graphs."""
        if not self.uses_graphs:
            self.release()

    def forget(self) -> None:
        self.prefixes.shrink_to(0)

    def release(self) -> None:
        self._drop_graphs()
        self.slots = self.states = None

    def _step(self, rows: int, reach: int, kinds: frozenset[int]) -> None:
        """Feed the first `rows` rows their last token, and draw the next."""
        assert self.slots
        state = self._state[:, :rows]
        attend = self.slots.stepping(state[_LENGTH], reach or None)
        recur = self.states.stepping(state[_IN_USE]) if self.states else None
        lasting = self.rotary.lasting_regimes()
        self.rotary.regimes = Regimes(lasting, state[_REGIME, :, None] if len(lasting) > 1 else None)
        inputs = {"input_ids": state[_TOKEN, :, None], "position_ids": state[_POSITION, :, None]}
        logits = self._model(**inputs, **packed.attending(attend, recur)).logits[:, 0]
        drawn = self._rules.choose(logits, state[_STREAM:], state[_KIND], kinds)
        self._drawn[: len(drawn), :rows] = drawn
        state[_TOKEN] = drawn[0]
        state[_LENGTH].add_(state[_IN_USE])
        state[_POSITION].add_(state[_IN_USE])

    def _replayable(self, rows: int, reach: int) -> graphs.Step:
        """The step's graph, which is recorded when it is first needed; or else the step itself."""
        key = rows, reach, frozenset(self._kinds)
        step = partial(self._step, *key)
        if self.uses_graphs and key not in self._recorded:
            # Recording takes the step. Taken again it writes the same keys and values, and the rest is undone: the
            # recurrent layers' matrices, which are too large to copy, by taking it with no row in use.
            changed = [self._state, self.states.stacks.tail] if self.states else [self._state]
            before = [tensor.clone() for tensor in changed]
            self._state[_IN_USE] = 0
            try:
                self._recorder = self._recorder or graphs.Recorder(self._on)
                self._recorded[key] = self._recorder.record(step)
            except Exception as error:  # some mixtures of experts read from the device, at some numbers of rows
                shortcuts.give_up(_GRAPHS, error)
                self.uses_graphs = False
                self._drop_graphs()
            for tensor, values in zip(changed, before, strict=True):
                tensor.copy_(values)
        return self._recorded.get(key, step)

    def _drop_graphs(self) -> None:
        self._recorder, self._recorded = None, {}

    def _find(self, start: Start) -> Known:
        if not start.reuses:
            return NOTHING_KNOWN
        return self.prefixes.find(self.rotary.regime(len(start.tokens)), _keys_of(start.request.images), start.tokens)

    def _pack(self, starts: Sequence[Start], known: Sequence[Known]) -> tuple[Row, list[Known], dict[str, bytes]]:
        """The row of what must be read, the distinct kept prefixes that it follows, and its images by their keys."""
        keys = {files: _keys_of(files) for files in {start.request.images for start in starts}}
        images = {key: file for files, each in keys.items() for key, file in zip(each, files, strict=True)}
        lines = [
            Line(keys[start.request.images], start.tokens, len(start.tokens), self.rotary.regime(len(start.tokens)))
            for start in starts
        ]
        return *pack_after(lines, known), images

    def _read_prompts(
        self, row: Row, known: list[Known], inputs: dict[str, Tensor], first: int, kept: dict[int, int]
    ) -> tuple[Tensor, dict[int, DeltaState]]:
        """Fill the slots from `first` on with the row's lines.

        Returns:
            The logits after each line. For the lines in `kept`, any recurrent layers' state after so many tokens.
        """
        assert self.slots
        if not self.uses_kernel:
            self.slots.clear_up_to(max(self._lengths))
        attend = self.slots.reading(packed.mixers_for(self._model, row, self._on)[0], row, known, first)
        copies: dict[int, DeltaState] = {}
        recur = None
        if self.states:
            recur, copies = self.states.reading(row, known, first, kept)

        known_tokens = sum(each.length for each in known)
        found = np.unique([path[-1] - known_tokens for path in row.paths], return_inverse=True)
        ends, end_of_line = (device.upload(torch.from_numpy(each), self._on) for each in found)
        self.rotary.regimes = regimes_of(row.regimes()[None], self._on)
        with packed.logits_only_at(self._model, ends):
            logits: Tensor = self._model(**inputs, **packed.attending(attend, recur)).logits
        return logits[0].index_select(0, end_of_line), copies

    def _holds_every_token(self, request: Request) -> bool:
        """Whether a row can be cut back to any token when it ends: it has no state, and outgrows no window."""
        longest = len(request.prompt) + request.sampling.max_new_tokens
        return not self._recurrent and all(longest <= layer.window for layer in self._layers if layer.window)

    def _length_to_keep(self, start: Start, known: Known) -> int:
        """How much of a start is copied as soon as it is read, as the row will not hold it when it ends; or 0.

        A state after the reply would seldom do: the device may have gone past the reply's end, and many templates
        drop its reasoning from the next turn, with the last tokens of this prompt.
        """
        if not start.reuses or self._holds_every_token(start.request):
            return 0
        return max(len(start.tokens) - SPARE_TOKENS, _end_of_images(start.request), known.length)

    def _keep_prefix(self, row: int, start: Start, length: int, shortest: int, state: DeltaState | None = None) -> None:
        """Keep the first `length` tokens of a row, for later lines that have at least `shortest` of them."""

        def read() -> Memory:
            assert self.slots
            return Memory(self.slots.read(row, length), state, start.experts)

        regime, images = self.rotary.regime(self._lengths[row]), _keys_of(start.request.images)
        self.prefixes.add(regime, images, start.tokens[:length], shortest, read)

    def _bucket(self, count: int) -> int:
        """Graphs are for a few sizes only. Without them, nothing is rounded up."""
        return _next_size(count) if self.uses_graphs else count

    def _rounded(self, tokens: int, *, growing: bool = False) -> int:
        return min(_next_size(tokens) if growing else self._bucket(tokens), max(tokens, self._longest))

    def _make_slots(self, room: Room, *, growing: bool) -> None:
        """For as many of the rows as the free memory holds."""
        rows = min(_next_size(room.rows) if growing else self._bucket(room.rows), room.most_rows)
        tokens = self._rounded(room.tokens, growing=growing)
        if growing and self.slots:  # or it would shrink in one direction each time that it grows in the other
            rows, tokens = max(rows, self.slots.rows), max(tokens, self.slots.tokens)
        self.release()
        self._keeps_prefixes = self._keeps_prefixes or room.prefixes
        fitting, self.prefixes.limit = self._divide_memory(tokens)
        self.prefixes.shrink_to(self.prefixes.limit)
        self._short_of_memory = fitting < rows
        if self._short_of_memory and not self._told_of_memory:
            log.info("the generator's memory holds %d sequences of %d tokens at once", fitting, tokens)
            self._told_of_memory = True
        self.slots = Slots(self._layers, min(rows, fitting), tokens, self._on)
        self.states = RecurrentStates(self._recurrent, self.slots.rows, self._on) if self._recurrent else None
        self._state = torch.zeros(_STREAM + noise.WORDS, self.slots.rows, dtype=torch.int64, device=self._on)
        self._drawn = torch.zeros(MOST_DRAWN, self.slots.rows, dtype=torch.float32, device=self._on)

    def _divide_memory(self, tokens: int) -> tuple[int, int]:
        """How many slots fit, and the bytes for prefixes. At least 1: if that is too many, the allocation says so."""
        a_slot = sum(layer.bytes_for(tokens) for layer in self._layers) + self._state_bytes
        if self._on == device.HOST:  # only what is used takes memory, and the batch must not depend on other programs
            total = psutil.virtual_memory().total
            for_slots = total // 2 if self._keeps_prefixes else total  # long contexts fill theirs from the start
            return max(1, for_slots // a_slot), int(total * _PREFIXES_OF_A_HOST)
        device.return_freed_memory()
        config = self._model.config.get_text_config()
        prefill = max(tokens, _PREFILL_TOKENS) * self._activations
        a_row = a_slot + config.vocab_size * _SAMPLING_BYTES_AN_ID
        free = device.free_bytes(self._on) + self.prefixes.nbytes
        if self._memory is not None:
            free = min(free, self._memory - sum(weight.nbytes for weight in self._model.parameters()))
        usable = max(0, free * _USABLE_MEMORY - prefill)
        for_prefixes = int(usable * _PREFIXES_OF_A_DEVICE) if self._keeps_prefixes else 0
        return max(1, int((usable - for_prefixes) // a_row)), for_prefixes

    @torch.inference_mode()
    def _try_graphs(self) -> None:
        """Several steps, as a graph that has frozen some value of the host's gets only the first one right."""
        sampling = Sampling(1.0, 5, self._model.config.get_text_config().vocab_size, (), ())
        prompts = [as_ids([25, 26, 27, 12, 13]), as_ids([29, 17])]
        starts = [Start(Request(prompt, seed, sampling), prompt) for seed, prompt in enumerate(prompts)]
        room = Room(len(starts), len(prompts[0]) + sampling.max_new_tokens, len(starts))

        def decode(*, replayed: bool) -> list[Tensor]:
            self.release()
            self.uses_graphs = True  # for its buckets: both ways then run the same kernels on the same shapes
            rows = self.begin(room)
            self.uses_graphs = replayed
            self.admit(starts[:rows])
            drawn = torch.stack([self.advance() for _ in range(sampling.max_new_tokens - 1)], 1)
            return list(drawn.nan_to_num())

        agrees = shortcuts.passes(_GRAPHS, partial(decode, replayed=True), partial(decode, replayed=False), 0.01)
        self.uses_graphs = self.uses_graphs and agrees
        self.release()


def _next_size(count: int) -> int:
    """The least of 16, 24, 32, 48, 64, 96 and so on that is enough."""
    power = 1 << (max(count, 16) - 1).bit_length()
    return power * 3 // 4 if 16 < count <= power * 3 // 4 else power


def _end_of_images(request: Request) -> int:
    """The tokens of its images all come before this one."""
    if not request.images:
        return 0
    of_images = np.flatnonzero(np.isin(request.prompt, request.sampling.banned))
    return int(of_images[-1]) + 1 if len(of_images) else len(request.prompt)


def _keys_of(images: Sequence[bytes]) -> tuple[str, ...]:
    return tuple(map(xxhash.xxh3_128_hexdigest, images))
