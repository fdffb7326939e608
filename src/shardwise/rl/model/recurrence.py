"""A gated delta net over a packed row, so that each token's state comes from its own line alone.

The row is a tree. It is cut into segments where lines part, and each segment starts from the state after its parent.
All segments of one depth form a wave, which is one scan. A run branches off at the last whole chunk of what it shares,
and reads the rest of that again: replies that begin alike then need no wave for each token at which two of them part.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.rl.model import convolution, delta_rule
from shardwise.rl.model.delta_net import DeltaInputs, DeltaShape
from shardwise.rl.model.delta_rule import CHUNK, DeltaTokens, Scan
from shardwise.rl.records.packing import Indices, Row
from shardwise.weights import device


class DeltaState(NamedTuple):
    """All that a layer knows of the tokens so far. Each tensor has leading dimensions, as for rows."""

    tail: Tensor  # the convolution's last inputs, [taps - 1, channels]
    matrix: Tensor  # [heads of values, key width, value width] in fp32


def blank_state(shape: DeltaShape, leading: Sequence[int], on: torch.device) -> DeltaState:
    """That before any token."""
    return DeltaState(
        torch.zeros(*leading, shape.taps - 1, sum(shape.channels), dtype=shape.dtype, device=on),
        torch.zeros(*leading, shape.value_heads, shape.key_width, shape.value_width, dtype=torch.float32, device=on),
    )


class _Branch(NamedTuple):
    """A start of a line, without the tokens that are known from before the row."""

    root: int  # which state it starts from: 0 is the blank one, and the known ones follow
    path: Indices  # among the row's own tokens


class _ScanSegment(NamedTuple):
    tokens: Indices
    parent: int | None  # by its last token; None for one that starts from its root
    root: int


class _ScanWave(NamedTuple):
    scan: Scan
    tokens: int
    parents: Tensor  # among the last wave's states; for the first, among the roots


class _ScanPlan(NamedTuple):
    waves: list[_ScanWave]
    tokens: Indices  # that the waves read, one after another
    back: Tensor  # for each token of the row, one place at which it is read
    wanted: Tensor  # the states, among those of the roots and then of all waves


class _ConvolutionPlan(NamedTuple):
    """Its places are among the roots' tails, followed by the row's tokens."""

    inputs: Tensor  # each run, after the tokens that come before it in its line
    outputs: Tensor  # where among the outputs the waves' tokens are
    wanted: Tensor  # the tails


class RowRecurrence:
    """Made for one row, and used by every layer."""

    def __init__(
        self, row: Row, on: torch.device, known: Sequence[int] = (), wanted: Sequence[tuple[int, int]] = ()
    ) -> None:
        """`known` has the lengths of the starts that the row's paths count before its own tokens.

        `read` gives a state for each of `wanted`: that of a line after so many tokens, no fewer than it has known.
        """
        self._row, self._on, self._wanted = row, on, wanted
        self._known = [0, *accumulate(known)]
        self._convolutions: dict[int, _ConvolutionPlan] = {}

    def __call__(self, inputs: DeltaInputs) -> Tensor:
        """For a row that follows nothing known."""
        return self._mix(inputs, blank_state(inputs.shape, [1], self._on))[0]

    def read(self, inputs: DeltaInputs, known: Sequence[DeltaState]) -> tuple[Tensor, DeltaState]:
        """From the state after each known start, the output and the wanted states."""
        states = zip(blank_state(inputs.shape, [], self._on), *known, strict=True)
        output, sources, matrices = self._mix(inputs, DeltaState(*map(torch.stack, states)))
        of_tails = self._convolution(inputs.shape.taps).wanted
        tails = torch.cat([source.index_select(0, of_tails) for source in sources], 1)
        wanted = torch.cat(matrices).index_select(0, self._scans.wanted)
        return output, DeltaState(tails.unflatten(0, (len(wanted), -1)), wanted)

    def _mix(self, inputs: DeltaInputs, roots: DeltaState) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The output; what the convolutions chose their inputs from; the matrices of the roots and of each wave."""
        shape, plan = inputs.shape, self._convolution(inputs.shape.taps)
        mixed, tails = (inputs.query, inputs.key, inputs.value), roots.tail.flatten(0, 1).split(shape.channels, 1)
        sources = [torch.cat([tail, each[0].flatten(1)]) for tail, each in zip(tails, mixed, strict=True)]
        kernel = convolution.uses_kernels(shape, self._on)
        convolved = []
        for source, filters in zip(sources, inputs.filters, strict=True):
            output = convolution.convolve(source.index_select(0, plan.inputs), filters.flatten(0, 1), kernel=kernel)
            convolved.append(output.index_select(0, plan.outputs).unflatten(1, filters.shape[:2]))
        gates = [each[0].index_select(0, self._tokens_of_waves) for each in (inputs.decay, inputs.strength)]

        waves, kernel = self._scans.waves, delta_rule.uses_kernels(shape, self._on)
        by_wave = [each.split([wave.tokens for wave in waves]) for each in (*convolved, *gates)]
        outputs, matrices = [], [roots.matrix]
        for wave, *tokens in zip(waves, *by_wave, strict=True):
            output, after = wave.scan(DeltaTokens(*tokens), matrices[-1].index_select(0, wave.parents), kernel=kernel)
            outputs.append(output)
            matrices.append(after)
        return torch.cat(outputs).index_select(0, self._scans.back)[None], sources, matrices

    def _branch(self, line: int, length: int | None = None) -> _Branch:
        path = self._row.paths[line]
        root = bisect_right(self._known, path[0]) % len(self._known)
        known = self._known[root] - self._known[root - 1] if root else 0
        return _Branch(root, path[known:length] - self._known[-1])

    @cached_property
    def _runs(self) -> list[tuple[_Branch, int]]:
        """Each with the number of its branch's tokens that it shares."""
        branches = [self._branch(run.line) for run in self._row.runs]
        own = [len(self._row.paths[run.line]) - run.shared for run in self._row.runs]
        return [(branch, len(branch.path) - count) for branch, count in zip(branches, own, strict=True)]

    @cached_property
    def _wanted_branches(self) -> list[_Branch]:
        return [self._branch(line, length) for line, length in self._wanted]

    def _segments_by_depth(self) -> list[list[_ScanSegment]]:
        is_last = np.zeros(len(self._row.tokens), bool)  # of a segment
        for (_, path), shared in self._runs:
            is_last[path[-1]] = True
            if shared >= CHUNK:
                is_last[path[shared - shared % CHUNK - 1]] = True
        for _, path in self._wanted_branches:
            is_last[path[-1:]] = True

        waves: list[list[_ScanSegment]] = []
        depth_after: dict[int | None, int] = {None: 0}
        for (root, path), shared in self._runs:
            stops = shared + 1 + np.flatnonzero(is_last[path[shared:]])
            for start, stop in pairwise([shared - shared % CHUNK, *stops]):
                segment = _ScanSegment(path[start:stop], int(path[start - 1]) if start else None, root)
                depth = depth_after[segment.parent]
                depth_after[int(segment.tokens[-1])] = depth + 1
                if depth == len(waves):
                    waves.append([])
                waves[depth].append(segment)
        return [sorted(wave, key=lambda segment: -len(segment.tokens)) for wave in waves]

    @cached_property
    def _scans(self) -> _ScanPlan:
        by_depth, waves = self._segments_by_depth(), []
        for earlier, segments in pairwise([[], *by_depth]):
            place_after = {int(segment.tokens[-1]): at for at, segment in enumerate(earlier)}
            parents = [each.root if each.parent is None else place_after[each.parent] for each in segments]
            lengths = [len(segment.tokens) for segment in segments]
            waves.append(_ScanWave(Scan(lengths, self._on), sum(lengths), self._upload(parents)))
        segments = [segment for wave in by_depth for segment in wave]
        tokens = np.concatenate([segment.tokens for segment in segments])
        state_after = {int(segment.tokens[-1]): at for at, segment in enumerate(segments, len(self._known))}
        wanted = [state_after[int(path[-1])] if len(path) else root for root, path in self._wanted_branches]
        return _ScanPlan(waves, tokens, self._upload(np.unique(tokens, return_index=True)[1]), self._upload(wanted))

    @cached_property
    def _tokens_of_waves(self) -> Tensor:
        return self._upload(self._scans.tokens)

    def _convolution(self, taps: int) -> _ConvolutionPlan:
        if taps not in self._convolutions:
            earlier = taps - 1

            def history(branch: _Branch) -> Indices:
                tail = branch.root * earlier + np.arange(earlier)
                return np.concatenate([tail, branch.path + len(self._known) * earlier])

            inputs = np.concatenate([history(branch)[shared:] for branch, shared in self._runs])
            run_of_token = np.arange(len(self._runs)).repeat([len(each.path) - shared for each, shared in self._runs])
            outputs = self._scans.tokens + earlier * run_of_token[self._scans.tokens]
            tails = [place for branch in self._wanted_branches for place in history(branch)[len(branch.path) :]]
            self._convolutions[taps] = _ConvolutionPlan(
                self._upload(inputs), self._upload(outputs), self._upload(tails)
            )
        return self._convolutions[taps]

    def _upload(self, places: Sequence[int] | Indices) -> Tensor:
        return device.upload(torch.from_numpy(np.asarray(places, np.int64)), self._on)
