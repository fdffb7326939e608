"""Turn a checkpoint into a Hugging Face folder, in one process and within a budget."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from shardwise import device
from shardwise.adapters import experts, optimizer
from shardwise.adapters.describe import describe
from shardwise.adapters.shard import Shard
from shardwise.checkpoint import adapter, commit, contents, manifest, rng, safetensors, values, verify
from shardwise.checkpoint.reading import lanes_for, read_copies
from shardwise.checkpoint.stored import StoredFile
from shardwise.checkpoint.writing import write_at
from shardwise.errors import CheckpointError, InputError
from shardwise.layout import Box, Directory, Piece, plan
from shardwise.layout.dtypes import DTYPES
from shardwise.transport.host import host_array
from shardwise.transport.lanes import Lanes

_MOST_SCRATCH_BYTES = 128 << 20


def export(
    folder: Path, out: Path, assets: Sequence[Path], dtype: str, budget: int, file_bytes: int, base: Path | None = None
) -> None:
    """`assets` are the tokenizer and the other files that go with the weights.

    A checkpoint of adapters gives peft's files, or with the folder of their `base`, the merged model.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder")
    saved = manifest.read(folder)
    facts, lora = values.decode(saved.values).get(contents.HUGGING_FACE), adapter.facts_of(folder)
    files, amend = verify.open_files(folder, saved), None
    if lora and base:
        amend, files = adapter.Merger(lora, files, budget // 4), safetensors.open_weights(base)
        outputs = amend.outputs(files, dtype)
    elif lora:
        outputs, file_bytes = lora.outputs(files, dtype), sys.maxsize
    elif facts:
        outputs = _outputs(files, facts, dtype)
    else:
        raise InputError(f"{folder} does not hold a transformers model; read it with shardwise.load")
    groups = list(_fill_groups(outputs, file_bytes))
    names = [f"model-{at:05}-of-{len(groups):05}.safetensors" for at in range(1, len(groups) + 1)]
    names = names if len(groups) > 1 else [lora.WEIGHTS if lora and not base else safetensors.SINGLE]

    out = out.resolve()
    aside = out.with_name(f".{out.name}{commit.PARTIAL}")
    try:
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir(parents=True)
        with lanes_for(budget // (3 if amend else 2)) as lanes:
            verify.check_segments(verify.share_of_segments(folder, saved, 0, 1), lanes)
            files = [file.with_experts_apart() for file in files]
            layout = Directory.of(file.pieces for file in files)
            for name, group in zip(names, groups, strict=True):
                _write_weights(aside / name, group, files, layout, lanes, amend)
        if len(groups) > 1:
            homes = {piece.names[-1]: name for name, group in zip(names, groups, strict=True) for piece in group}
            total = sum(piece.nbytes for group in groups for piece in group)
            _write_json(aside / safetensors.INDEX, safetensors.Index(metadata={"total_size": total}, weight_map=homes))
        if lora and not base:
            _write_json(aside / lora.CONFIG, lora.peft_config())
            assets = [path for path in assets if path.name != "config.json"]  # or it would pass for a whole model
        _write_companions(aside, assets, facts or {}, dtype)
        for path in aside.rglob("*"):
            commit.sync(path)
        commit.publish_folder(aside, out)
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _outputs(files: list[StoredFile], facts: dict[str, Any], dtype: str) -> list[Piece]:
    """Whole tensors, as the model's files have them. The last name of each is the one to write.

    Buffers, such as a router's bias, keep their dtype.
    """
    stacked = [
        Piece((name, each["name_in_files"]), tuple(each["shape"]), Box.whole(each["shape"]), dtype)
        for name, each in facts["stacked_in_files"].items()
    ]
    restacked = {part.piece.name for piece in stacked for part in experts.unstack(piece)}
    exact = set(facts["buffers"])
    outputs = {}
    for piece in (piece for file in files for piece in file.pieces):
        if not piece.name.startswith((optimizer.PREFIX, rng.PREFIX)) and restacked.isdisjoint(piece.names):
            cast = DTYPES[piece.dtype].floating and piece.name not in exact
            outputs[piece.name] = Piece(
                (piece.name,), piece.shape, Box.whole(piece.shape), dtype if cast else piece.dtype
            )
    return [*outputs.values(), *stacked]


def _fill_groups(pieces: list[Piece], most_bytes: int) -> Iterator[list[Piece]]:
    """Consecutive pieces, each group within `most_bytes` unless one piece is larger."""
    group: list[Piece] = []
    used = 0
    for piece in pieces:
        if group and used + piece.nbytes > most_bytes:
            yield group
            group, used = [], 0
        group.append(piece)
        used += piece.nbytes
    yield group


def _write_weights(
    path: Path,
    pieces: list[Piece],
    files: list[StoredFile],
    layout: Directory,
    lanes: Lanes,
    amend: adapter.Merger | None,
) -> None:
    pieces = sorted(pieces, key=lambda piece: -piece.itemsize)  # so that every tensor is aligned
    header = safetensors.encode_header(pieces, [piece.names[-1] for piece in pieces], {})
    room = max(1, min(lanes.budget, _MOST_SCRATCH_BYTES) // 8) * 8
    scratch = device.byte_buffer(room)
    parts = [replace(piece, box=box) for piece in pieces for box in piece.box.split(room // piece.itemsize)]
    with path.open("xb", buffering=0) as file:
        write_at(file.fileno(), header, 0)
        offset = len(header)
        for batch in _fill_groups(parts, room):
            state: dict[str, list[Shard]] = {}
            used = 0
            for part in batch:
                view = scratch[used : used + part.nbytes].view(device.dtype_named(part.dtype)).view(part.box.size)
                state.setdefault(part.name, []).append(Shard(view, part.shape, part.box.offset))
                used += part.nbytes
            target = describe(state)
            read_copies(files, plan(layout, target.pieces), target, lanes)
            if amend:
                amend(target)
            write_at(file.fileno(), host_array(scratch)[:used], offset)
            offset += used


def _write_companions(out: Path, assets: Sequence[Path], facts: dict[str, Any], dtype: str) -> None:
    if facts.get("generation_config"):
        _write_json(out / "generation_config.json", facts["generation_config"])
    for path in assets:
        shutil.copyfile(path, out / path.name)
    config = json.loads((out / "config.json").read_bytes()) if (out / "config.json").exists() else facts.get("config")
    if config:
        _set_dtype(config, dtype)
        _write_json(out / "config.json", {**config, "dtype": dtype})


def _set_dtype(config: dict[str, Any], dtype: str) -> None:
    config.update({key: dtype for key in ("dtype", "torch_dtype") if key in config})
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            _set_dtype(value, dtype)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(msgspec.to_builtins(content), indent=2) + os.linesep)
