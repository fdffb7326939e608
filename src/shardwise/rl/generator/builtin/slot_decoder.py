"""The decoder for a model that takes packed rows. Every row has its own length, so rows can join at any time."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from shardwise.rl.generator.builtin import noise
from shardwise.rl.generator.builtin.sampling import Start, choose, streams_for
from shardwise.rl.generator.builtin.slots import MaskedAttention, Slots, has_kernel, heads_of
from shardwise.rl.model import packed
from shardwise.rl.model.attention import RowAttention
from shardwise.rl.model.rotary import Regimes, Rotary, regimes_of
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.packing import Line, Row, pack
from shardwise.rl.records.rollout import Request, Sampling
from shardwise.weights import device
from shardwise.weights.device import graphs, kernels, shortcuts

_PREFILL_TOKENS = 8192
_ACTIVATIONS_A_TOKEN = 64  # in hidden states: the most that one layer holds while it reads a prompt
_SAMPLING_BYTES_AN_ID = 96  # for each row: sorted fp32 logits, in the allocator's pools of two streams and the graphs
_USABLE_MEMORY = 0.9
_GRAPHS = "CUDA graphs"

# The state of a row is a column of one table on the device. A column of zeros is a row that only fills up a bucket.
_TOKEN, _LENGTH, _POSITION, _IN_USE, _REGIME, _STREAM = range(6)

log = logging.getLogger(__name__)


class SlotDecoder:
    """Its step has fixed shapes and addresses, and takes nothing from the host, so a graph can replay it."""

    def __init__(
        self, model: Any, vision: Vision, rotary: Rotary, *, memory: int | None = None, longest: int = 0
    ) -> None:
        """With the weights it holds at most `memory` bytes. It expects no sequence of more than `longest` tokens."""
        self._model, self._vision, self._on, self.rotary = model, vision, model.device, rotary
        self._memory, self._longest = memory, longest
        self._layers = heads_of(model, self._on)
        self._lengths: list[int] = []  # the host's copy
        self._weights: list[int] = []  # the addresses that the graphs read
        self._short_of_memory = self._told_of_memory = False
        self.slots: Slots | None = None
        self._recorder: graphs.Recorder | None = None
        self._recorded: dict[tuple[int, int, Sampling], graphs.Step] = {}
        self.uses_kernel = has_kernel(self._layers, self._on)
        self.uses_graphs = graphs.available(self._on)
        if self.uses_graphs:
            self._try_graphs()

    def begin(self, requests: Sequence[Request], sampling: Sampling, most_rows: int) -> int:
        rows = sum(len(request.seeds) for request in requests)
        tokens = max(len(request.prompt) for request in requests) + sampling.max_new_tokens
        slots = self._slots_for(min(self._bucket(rows), most_rows), tokens)
        slots.forget()
        self._sampling, self._lengths = sampling, []
        self._state.zero_()
        weights = [tensor.data_ptr() for tensor in chain(self._model.parameters(), self._model.buffers())]
        if weights != self._weights:
            self._drop_graphs()
            self._weights = weights
        return min(slots.rows, most_rows)

    def takes(self, joining: Sequence[Request], request: Request) -> bool:
        return not joining or sum(map(len, {each.prompt for each in (*joining, request)})) <= _PREFILL_TOKENS

    def admit(self, starts: Sequence[Start]) -> Tensor:
        row, images = self._pack([start.request for start in starts])
        inputs, following = packed.inputs_for(self._model, row, self._on, self._vision, images)
        first = len(self._lengths)
        self._lengths += map(len, row.paths)
        logits = self._read_prompts(row, inputs, first)

        state = torch.zeros(_STREAM + noise.WORDS, len(starts), dtype=torch.int64)
        state[_LENGTH] = torch.tensor(self._lengths[first:])
        state[_POSITION] = torch.tensor(following)
        state[_IN_USE] = 1
        state[_REGIME] = torch.tensor([line.regime for line in row.lines])
        state[_STREAM:] = streams_for(starts, logits, self._sampling)
        state = device.upload(state, self._on)
        drawn = choose(logits, state[_STREAM:], self._sampling)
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
        return self._drawn[:, : len(self._lengths)].clone()

    def keep(self, rows: list[int]) -> list[int]:
        """The last rows move into the gaps, so the others are not copied."""
        assert self.slots
        gaps, last = sorted(set(range(len(rows))) - set(rows)), [row for row in rows if row >= len(rows)]
        order = list(range(len(rows)))
        for gap, row in zip(gaps, last, strict=True):
            order[gap] = row
            self.slots.move(row, gap, self._lengths[row])
        if gaps:
            self._state[:, : len(order)] = self._state.index_select(1, device.upload(torch.tensor(order), self._on))
        self._state[:, len(order) :].zero_()
        self._lengths = [self._lengths[row] for row in order]
        return order

    def end(self) -> None:
        """Slots are worth keeping only for their graphs."""
        if not self.uses_graphs:
            self.release()

    def release(self) -> None:
        self._drop_graphs()
        self.slots = None

    def _step(self, rows: int, reach: int) -> None:
        """Feed the first `rows` rows their last token, and draw the next."""
        assert self.slots
        state, layers = self._state[:, :rows], iter(self.slots.layers)
        lengths = state[_LENGTH]
        masked = None if self.uses_kernel else MaskedAttention(lengths, reach)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            keys, values = next(layers)
            if masked:
                return masked(query, key, value, keys, values, scale)
            return kernels.attend_to_slots(query, key, value, keys, values, lengths, scale)

        lasting = self.rotary.lasting_regimes()
        self.rotary.regimes = Regimes(lasting, state[_REGIME, :, None] if len(lasting) > 1 else None)
        inputs = {"input_ids": state[_TOKEN, :, None], "position_ids": state[_POSITION, :, None]}
        logits = self._model(**inputs, **packed.attending(attend)).logits[:, 0]
        drawn = choose(logits, state[_STREAM:], self._sampling)
        self._drawn[:, :rows] = drawn
        state[_TOKEN] = drawn[0]
        state[_LENGTH].add_(state[_IN_USE])
        state[_POSITION].add_(state[_IN_USE])

    def _replayable(self, rows: int, reach: int) -> graphs.Step:
        """The step's graph, which is recorded when it is first needed; or else the step itself."""
        step, key = partial(self._step, rows, reach), (rows, reach, self._sampling)
        if self.uses_graphs and key not in self._recorded:
            before = self._state.clone()
            try:
                self._recorder = self._recorder or graphs.Recorder(self._on)
                self._recorded[key] = self._recorder.record(step)
            except Exception as error:  # some mixtures of experts read from the device, at some numbers of rows
                shortcuts.give_up(_GRAPHS, error)
                self.uses_graphs = False
                self._drop_graphs()
            self._state.copy_(before)  # recording took the step; taking it again writes the same keys and values
        return self._recorded.get(key, step)

    def _drop_graphs(self) -> None:
        self._recorder, self._recorded = None, {}

    def _pack(self, requests: Sequence[Request]) -> tuple[Row, dict[str, bytes]]:
        distinct = {id(each): each for each in requests}
        keys = {identity: each.image_keys for identity, each in distinct.items()}
        images = {key: data for at, each in distinct.items() for key, data in zip(keys[at], each.images, strict=True)}
        lines = [
            Line(keys[id(each)], each.prompt, len(each.prompt), self.rotary.regime(len(each.prompt)))
            for each in requests
        ]
        return pack(lines), images

    def _read_prompts(self, row: Row, inputs: dict[str, Tensor], first: int) -> Tensor:
        """Fill the slots from `first` on with the row's lines. Returns the logits after each."""
        assert self.slots
        if not self.uses_kernel:
            self.slots.clear_up_to(max(self._lengths))
        attention, layers = RowAttention(row, self._on), iter(self.slots.layers)
        places = [(np.full(len(path), at), np.arange(len(path)), path) for at, path in enumerate(row.paths, first)]
        rows, tokens, sources = device.upload(torch.from_numpy(np.concatenate(places, axis=1)), self._on)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            for slot, new in zip(next(layers), (key, value), strict=True):
                slot[rows, :, tokens] = new[0].transpose(0, 1)[sources]
            return attention(query, key, value, scale)

        found = np.unique([path[-1] for path in row.paths], return_inverse=True)
        ends, end_of_line = (device.upload(torch.from_numpy(each), self._on) for each in found)
        self.rotary.regimes = regimes_of(row.regimes()[None], self._on)
        with packed.logits_only_at(self._model, ends):
            logits: Tensor = self._model(**inputs, **packed.attending(attend)).logits
        return logits[0].index_select(0, end_of_line)

    def _bucket(self, count: int) -> int:
        """Graphs are for 16, 24, 32, 48, 64, 96 and so on. Without them, nothing is rounded up."""
        if not self.uses_graphs:
            return count
        power = 1 << (max(count, 16) - 1).bit_length()
        return power * 3 // 4 if 16 < count <= power * 3 // 4 else power

    def _slots_for(self, rows: int, tokens: int) -> Slots:
        """Those that there are if they will do, or else as many of `rows` as the free memory holds."""
        rounded = min(self._bucket(tokens), max(tokens, self._longest))
        if self.slots and self.slots.tokens >= tokens:
            no_more_would_fit = self._short_of_memory and self.slots.tokens <= rounded
            if self.slots.rows >= rows or no_more_would_fit:
                return self.slots
        self.release()
        fitting = self._rows_that_fit(rounded)
        self._short_of_memory = fitting < rows
        if self._short_of_memory and not self._told_of_memory:
            log.info("the generator's memory holds %d sequences of %d tokens at once", fitting, rounded)
            self._told_of_memory = True
        self.slots = Slots(self._layers, min(rows, fitting), rounded, self._on)
        self._state = torch.zeros(_STREAM + noise.WORDS, self.slots.rows, dtype=torch.int64, device=self._on)
        self._drawn = torch.zeros(2, self.slots.rows, dtype=torch.float32, device=self._on)
        return self.slots

    def _rows_that_fit(self, tokens: int) -> int:
        """At least 1: if even that is too many, the allocation says so."""
        a_slot = tokens * sum(layer.bytes_a_token for layer in self._layers)
        if self._on == device.HOST:  # only what is used takes memory, and the batch must not depend on other programs
            return max(1, psutil.virtual_memory().total // a_slot)
        device.return_freed_memory()
        config = self._model.config.get_text_config()
        prefill = max(tokens, _PREFILL_TOKENS) * _ACTIVATIONS_A_TOKEN * config.hidden_size * self._model.dtype.itemsize
        a_row = a_slot + config.vocab_size * _SAMPLING_BYTES_AN_ID
        free = device.free_bytes(self._on)
        if self._memory is not None:
            free = min(free, self._memory - sum(weight.nbytes for weight in self._model.parameters()))
        return max(1, int((free * _USABLE_MEMORY - prefill) // a_row))

    @torch.inference_mode()
    def _try_graphs(self) -> None:
        """Several steps, as a graph that has frozen some value of the host's gets only the first one right."""
        sampling = Sampling(1.0, 5, self._model.config.get_text_config().vocab_size, (), ())
        requests = [Request((25, 26, 27, 12, 13), (0,)), Request((29, 17), (1,))]

        def decode(*, replayed: bool) -> list[Tensor]:
            self.release()
            self.uses_graphs = True  # for its buckets: both ways then run the same kernels on the same shapes
            rows = self.begin(requests, sampling, len(requests))
            self.uses_graphs = replayed
            self.admit([Start(request, request.seeds[0]) for request in requests[:rows]])
            drawn = torch.stack([self.advance() for _ in range(sampling.max_new_tokens - 1)], 1)
            return list(drawn.nan_to_num())

        agrees = shortcuts.passes(_GRAPHS, partial(decode, replayed=True), partial(decode, replayed=False), 0.01)
        self.uses_graphs = self.uses_graphs and agrees
        self.release()
