"""Attention over a packed row by any rule and on any device, one rectangle of queries and keys at a time."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.rl.model.attention_parts import Attended
from shardwise.rl.model.attention_rule import AttentionRule
from shardwise.rl.records.packing import Indices
from shardwise.weights import device

_TILE_ON_A_HOST, _TILE_ON_A_DEVICE = (64, 1024), (1024, 2048)  # queries and keys
_HIDDEN = -1e30  # a score with no weight. It is finite, as a query may see no key of a tile


class _Tile(NamedTuple):
    keys: slice
    masked: bool  # whether some query does not see some key


class _Strip(NamedTuple):
    """Some neighbouring queries, and the tiles of all keys that they see."""

    queries: slice
    tiles: list[_Tile]


class TiledAttention:
    """The plain way to attend in parts. Its tiles are slices of the row, so it copies no key for each run."""

    def __init__(self, runs: Sequence[tuple[Indices, int]], images: Sequence[range], on: torch.device) -> None:
        """`runs` has each one's path and shared length. The tokens of each of `images` see one another."""
        self._runs, self._images = runs, images
        self._most_queries, self._most_keys = _TILE_ON_A_HOST if on == device.HOST else _TILE_ON_A_DEVICE
        self._starts = [int(path[shared]) for path, shared in runs]
        self._known, self._tokens = self._starts[0], int(runs[-1][0][-1]) + 1  # known tokens have keys but no queries
        # The row is a tree in depth-first order, so the tokens that follow one in their lines are neighbours.
        self._places = self._positions, self._seen_from, self._seen_until = np.zeros((3, self._tokens), np.int64)
        for path, _ in runs:
            self._positions[path], self._seen_until[path] = np.arange(len(path)), path[-1] + 1
        for path, shared in reversed(runs):
            self._seen_from[path] = np.maximum(path, path[shared])
        for image in images:
            self._seen_from[image.start : image.stop] = image.start
        self._on_the_device = device.upload(torch.from_numpy(self._places), on)
        self._strips: dict[int | None, list[_Strip]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Attended:
        query, key, value = _grouped(query, key), key.transpose(0, 1), value.transpose(0, 1)
        output = query.new_empty(*query.shape[:3], value.shape[2])
        normaliser = query.new_empty(query.shape[:3], dtype=torch.float32)
        for strip in self._strips_for(rule.window):
            so_far = None
            for tile in strip.tiles:
                scores = self._masked(_scores(query[:, strip.queries], key[:, tile.keys], rule), strip, tile, rule)
                peak = scores.amax(-1, keepdim=True)
                weights = scores.sub_(peak).exp_()
                total = weights.sum(-1, keepdim=True)
                mean = _product(weights.to(value.dtype), value[:, tile.keys]) / total
                part = Attended(mean, (peak + total.log())[..., 0])
                so_far = so_far.joined(part) if so_far else part
            assert so_far
            output[:, strip.queries], normaliser[:, strip.queries] = so_far
        return Attended(_ungrouped(output), _ungrouped(normaliser))

    def gradients(
        self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule, whole: Attended, of_output: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        expected = (of_output.float() * whole.output).sum(-1, keepdim=True)  # of the weights' gradients
        query, of_output, expected, normaliser = (
            _grouped(each, key) for each in (query, of_output, expected, whole.normaliser[..., None])
        )
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        of_query, of_key, of_value = (each.new_zeros(each.shape, dtype=torch.float32) for each in (query, key, value))
        for strip in self._strips_for(rule.window):
            queries, of_outputs = query[:, strip.queries], of_output[:, strip.queries]
            for tile in strip.tiles:
                scores = _scores(queries, key[:, tile.keys], rule)
                slope = rule.scale_for(key.shape[2]) * (1 - (scores / rule.cap).square() if rule.cap else 1)
                weights = self._masked(scores, strip, tile, rule).sub_(normaliser[:, strip.queries]).exp_()
                of_weights = _product(of_outputs, value[:, tile.keys].mT).float()
                of_products = of_weights.sub_(expected[:, strip.queries]).mul_(weights).mul_(slope).to(key.dtype)
                of_query[:, strip.queries] += _product(of_products, key[:, tile.keys])
                of_key[:, tile.keys] += of_products.flatten(1, 2).mT @ queries.flatten(1, 2)
                of_value[:, tile.keys] += weights.to(value.dtype).flatten(1, 2).mT @ of_outputs.flatten(1, 2)
        return _ungrouped(of_query), of_key.transpose(0, 1), of_value.transpose(0, 1)

    def _masked(self, scores: Tensor, strip: _Strip, tile: _Tile, rule: AttentionRule) -> Tensor:
        if not tile.masked:
            return scores
        start, stop = self._known + strip.queries.start, self._known + strip.queries.stop
        queries = torch.arange(start, stop, device=scores.device)[:, None]
        positions, seen_from, seen_until = self._on_the_device[:, tile.keys]
        hidden = (queries < seen_from) | (queries >= seen_until)
        if rule.window:
            hidden |= self._on_the_device[0, start:stop, None] - rule.window >= positions
        return scores.masked_fill_(hidden[:, None], _HIDDEN)

    def _strips_for(self, window: int | None) -> list[_Strip]:
        if window not in self._strips:
            starts = range(self._known, self._tokens, self._most_queries)
            bounds = [(start, min(start + self._most_queries, self._tokens)) for start in starts]
            self._strips[window] = [
                _Strip(slice(start - self._known, stop - self._known), self._tiles(start, stop, window or self._tokens))
                for start, stop in bounds
            ]
        return self._strips[window]

    def _tiles(self, start: int, stop: int, window: int) -> list[_Tile]:
        """For the queries from `start` to `stop`. Keys that lie close together share a tile."""
        seen = np.zeros(self._tokens, bool)
        for keys in self._keys_seen(start, stop, window):
            seen[keys] = True
        places = np.flatnonzero(seen)
        tiles, furthest = [], self._positions[start:stop].max()
        for close in np.split(places, np.flatnonzero(np.diff(places) > self._most_queries) + 1):
            end = int(close[-1]) + 1
            for first in range(int(close[0]), end, self._most_keys):
                keys = slice(first, min(first + self._most_keys, end))
                in_every_line = self._seen_from[keys].max() <= start and self._seen_until[keys].min() >= stop
                tiles.append(_Tile(keys, not in_every_line or furthest - self._positions[keys].min() >= window))
        return tiles

    def _keys_seen(self, start: int, stop: int, window: int) -> Iterator[Indices | slice]:
        for at in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1)):
            path, shared = self._runs[at]
            offset = shared - self._starts[at]  # from a place in the row to a position in the line
            yield path[max(max(start + offset, shared) - window + 1, 0) : stop + offset]
        yield from (slice(stop, image.stop) for image in self._images if image.start < stop < image.stop)


def _grouped(of_queries: Tensor, key: Tensor) -> Tensor:
    """From [tokens, heads, width] to [heads of keys, tokens, heads that share them, width]."""
    return torch.unflatten(of_queries, 1, (key.shape[1], -1)).transpose(0, 1).contiguous()


def _ungrouped(grouped: Tensor) -> Tensor:
    return grouped.transpose(0, 1).flatten(1, 2)


def _product(grouped: Tensor, matrices: Tensor) -> Tensor:
    return (grouped.flatten(1, 2) @ matrices).view(*grouped.shape[:3], -1)


def _scores(queries: Tensor, keys: Tensor, rule: AttentionRule) -> Tensor:
    return rule.capped(_product(queries, keys.mT).float().mul_(rule.scale_for(keys.shape[2])))
