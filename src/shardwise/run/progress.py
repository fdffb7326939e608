"""Where a run stands in its stream of rows, and the stream that goes on from there."""

from collections import defaultdict

import msgspec

from shardwise.config.sources import UNNAMED
from shardwise.errors import InputError, ShardwiseError
from shardwise.journal.checkpoints import Checkpoints
from shardwise.rl.data.order import Epochs
from shardwise.rl.data.stream import RetiredError, RowStream, SourceState, StreamState, Supply
from shardwise.run.inputs import Inputs
from shardwise.weights.checkpoint import contents, manifest, values
from shardwise.weights.checkpoint.places import place_of


class Progress(msgspec.Struct, frozen=True):
    """A checkpoint keeps it. Those from before there were mixtures have no `stream`, and may have `used_early`."""

    position: int = 0  # how many rows have been used, but for those of `used_early`
    dropped: int = 0  # groups, because their reward or agent failed
    used_early: list[int] = []  # later positions whose groups ended sooner, and have been used
    stream: StreamState | None = None


def open_stream(inputs: Inputs, progress: Progress) -> RowStream:
    config = inputs.config
    seed = config.run.seed if config.data.shuffle else None
    by_source = defaultdict(list)
    for example in inputs.train:
        by_source[example.source_key].append(example)
    supplies = {}
    for name, examples in by_source.items():
        source = inputs.sources[name]
        epochs = Epochs(len(examples), seed, 0 if name else inputs.epoch_length, name)
        supplies[name] = Supply(examples, source.weight, inputs.data_fingerprints[source.key("data.train")], epochs)
    state = progress.stream or _from_positions(progress, supplies.get(UNNAMED))
    return RowStream(supplies, state, config.data.retire_after)


def check_rows_are_left(inputs: Inputs, checkpoints: Checkpoints) -> None:
    """Refuse a resume that would load its model only to find every prompt retired."""
    if not (inputs.config.data.retire_after and (saved := checkpoints.existing())):
        return
    step = max(saved)
    try:
        extra = values.decode(manifest.read(place_of(saved[step], "run.dir")).values)[contents.EXTRA]
    except ShardwiseError:  # the restore says what is wrong, and falls back to the checkpoint before it
        return
    try:
        open_stream(inputs, msgspec.convert(extra, Progress)).check_has((inputs.steps - step) * inputs.rows_a_step)
    except RetiredError as error:
        raise InputError(f"{saved[step]}: {error}") from None


def _from_positions(progress: Progress, supply: Supply | None) -> StreamState:
    if supply is None:
        return StreamState()
    drawn = max(progress.used_early, default=progress.position - 1) + 1
    unused = (position for position in range(progress.position, drawn) if position not in progress.used_early)
    waiting = [(UNNAMED, supply.examples[supply.epochs.index_at(position)].number) for position in unused]
    return StreamState({UNNAMED: SourceState(supply.fingerprint, drawn)}, waiting)
