"""Check a caller's datums before any rank sees them, and note what planning needs to know of each."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardwise.errors import InputError
from shardwise.rl.algorithms.distribution import MODELS_OWN, Distribution
from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.choices import RoutingShape
from shardwise.rl.records.datum import Datum, is_repeated
from shardwise.rl.trainer import replay
from shardwise.rl.trainer.messages import Entry, ModelLimits


class Picture(NamedTuple):
    file: bytes
    where: str  # a datum that has it


CountImageTokens = Callable[[Mapping[str, Picture]], Mapping[str, int]]
"""For images by their keys, how many tokens stand for each."""


class DatumChecker:
    """Makes entries of datums, for one model."""

    def __init__(self, limits: ModelLimits, count: CountImageTokens) -> None:
        self.limits, self._count = limits, count

    def entries(
        self, data: Iterable[Datum], distribution: Distribution, routing: RoutingShape | None = None
    ) -> list[Entry]:
        """Raises an `InputError` that names the first bad datum. Trained tokens must be possible in `distribution`.

        The entries keep their nuclei unless that is the model's own, and their experts only with `routing`.
        """
        datums = self._as_list(data)
        keys, pictures = self._pictures(datums)
        sizes = self._count(pictures)
        entries = []
        for index, datum in enumerate(datums):
            try:
                entry = self._entry(datum, distribution, [keys[id(file)] for file in datum.images], sizes)
                entries.append(self._following(entry, distribution, routing))
            except InputError as error:
                raise InputError(f"datum {index}: {error}") from None
        return entries

    def _as_list(self, data: Iterable[Datum]) -> list[Datum]:
        if not isinstance(data, Iterable):
            raise InputError(f"data must be a list of Datums, not a {type(data).__name__}")
        datums = list(data)
        if not datums:
            raise InputError("there is no data: give at least one Datum")
        for index, datum in enumerate(datums):
            if not isinstance(datum, Datum):
                raise InputError(f"data must be a list of Datums, and item {index} is a {type(datum).__name__}")
        return datums

    def _pictures(self, datums: list[Datum]) -> tuple[dict[int, str], dict[str, Picture]]:
        """The key of each image by its identity, so that a group's are hashed once; and the images by key."""
        keys: dict[int, str] = {}
        pictures: dict[str, Picture] = {}
        for index, datum in enumerate(datums):
            for file in datum.images:
                if id(file) not in keys:
                    self._check_takes(file, f"datum {index}")
                    keys[id(file)] = xxhash.xxh3_128_hexdigest(file)
                    pictures.setdefault(keys[id(file)], Picture(file, f"datum {index}"))
        return keys, pictures

    def _check_takes(self, file: object, where: str) -> None:
        if not isinstance(file, bytes):
            raise InputError(f"{where}: an image must be the bytes of its file, not a {type(file).__name__}")
        if not self.limits.placeholders:
            raise InputError(f"{where}: it has an image, and this model takes none")
        if obstacle := self.limits.obstacle:
            raise InputError(f"{where}: images need packed sequences, which this model cannot take: {obstacle}")

    def _entry(self, datum: Datum, distribution: Distribution, keys: list[str], sizes: Mapping[str, int]) -> Entry:
        tokens = datum.read("tokens")
        for name in datum.names:
            if name != "tokens":
                _check_column(datum, name, len(tokens))
        trained = datum.read("weights") != 0
        self._check_tokens(tokens, trained, distribution)
        read = len(tokens) - 1 - int(trained[::-1].argmax()) if trained.any() else 0
        places = [place for place in self._places(tokens, [sizes[key] for key in keys]) if place[0] < read]
        if places:
            read = max(read, places[-1][1])  # an image is read whole
        return Entry(datum, len(tokens), read, tuple(keys[: len(places)]), tuple(places))

    def _following(self, entry: Entry, distribution: Distribution, routing: RoutingShape | None) -> Entry:
        """With only those of the generator's choices that the pass follows."""
        if not entry.datum.choices:
            return entry
        kept = replay.kept_choices(entry.datum, nuclei=distribution != MODELS_OWN, routing=routing, ids=self.limits.ids)
        return entry._replace(datum=entry.datum.with_choices(kept), routes=replay.routes_of(kept, entry.read))

    def _check_tokens(self, tokens: Ids, trained: NDArray[np.bool_], distribution: Distribution) -> None:
        context, ids, highest = self.limits.context, self.limits.ids, tokens.max()
        if context and len(tokens) > context:
            raise InputError(f"it is too long: it has {len(tokens)} tokens, and the model's context is {context}")
        if trained[0]:
            raise InputError("the weight of its first token must be 0, as nothing comes before it to predict it from")
        if highest >= ids or tokens.min() < 0:
            at = int(((tokens >= ids) | (tokens < 0)).argmax())
            raise InputError(f"token {at} has the id {tokens[at]}, beyond the model's vocabulary of {ids}")
        if highest >= distribution.vocabulary or distribution.banned:
            impossible = trained & ((tokens >= distribution.vocabulary) | np.isin(tokens, distribution.banned))
            if impossible.any():
                at = int(impossible.argmax())
                raise InputError(
                    f"token {at} has a weight, but its id {tokens[at]} is never sampled: it stands for an image, "
                    f"or is beyond the tokenizer's vocabulary of {distribution.vocabulary}"
                )

    def _places(self, tokens: Ids, sizes: list[int]) -> list[tuple[int, int]]:
        """Where the tokens of images of these sizes start and stop."""
        if not self.limits.placeholders:
            return []
        found = np.flatnonzero(np.isin(tokens, self.limits.placeholders))
        if len(found) != sum(sizes):
            raise InputError(f"{len(found)} of its tokens stand for images, and its images need {sum(sizes)}")
        ends = np.cumsum(sizes, dtype=np.int64)
        return [(int(found[end - size]), int(found[end - 1]) + 1) for size, end in zip(sizes, ends, strict=True)]


def _check_column(datum: Datum, name: str, length: int) -> None:
    pieces = datum.pieces(name)
    if (found := sum(map(len, pieces))) != length:
        raise InputError(f"it has {length} tokens, but {found} entries in its {name}")
    if not all(np.isfinite(piece[:1] if is_repeated(piece) else piece).all() for piece in pieces):
        values = datum.read(name)
        at = int(np.isfinite(values).argmin())
        raise InputError(f"its {name} must be finite, and entry {at} is {values[at]}")
