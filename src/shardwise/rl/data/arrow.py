"""Parquet files and Hugging Face datasets."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardwise.base import extras
from shardwise.base.sizes import format_bytes
from shardwise.base.text import is_bomb
from shardwise.errors import InputError, listed
from shardwise.rl.data import arrow_values, limits
from shardwise.rl.data.settings import DATASET_PREFIX

_ROWS_AT_ONCE = 64  # few, as a value that a file stores once is copied for each row that has it


def read_parquet(path: Path) -> list[tuple[str, Any]]:
    parquet = extras.load("pyarrow.parquet", "parquet", f"reading {path}")
    from pyarrow import ArrowException

    try:
        file = parquet.ParquetFile(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_size(str(path), sum(group.total_byte_size for group in groups), path.stat().st_size)
        return _rows(str(path), file.iter_batches(_ROWS_AT_ONCE, use_threads=False), path.stat().st_size)
    except (InputError, MemoryError):
        raise
    except (OSError, ValueError, ArrowException) as error:
        raise InputError(f"{path} is not a whole parquet file: {error}") from None


def read_dataset(source: str) -> tuple[list[tuple[str, Any]], list[Path]]:
    """`hf:NAME`, `hf:NAME:SPLIT`, `hf:NAME:CONFIG:SPLIT`, or a folder. Also returns the files that hold it."""
    datasets = extras.load("datasets", "datasets", f"reading {source}")
    name, *chosen = source.removeprefix(DATASET_PREFIX).split(":") if source.startswith(DATASET_PREFIX) else [source]
    saved = any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json"))
    datasets.disable_progress_bars()
    try:
        dataset = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, *chosen[:-1])
    except Exception as error:  # its errors have no common root
        raise InputError(f"cannot load the dataset {name}: {error.__cause__ or error}") from None
    if isinstance(dataset, dict):
        split = chosen[-1] if chosen else next(iter(dataset)) if len(dataset) == 1 else None
        if split not in dataset:
            raise InputError(f"{name} has the splits {listed(list(dataset))}; name one, as in hf:{name}:{min(dataset)}")
        dataset = dataset[split]
    files = [Path(each["filename"]) for each in dataset.cache_files]
    return rows_of_dataset(source, dataset), files


def rows_of_dataset(name: str, dataset: Any) -> list[tuple[str, Any]]:
    """Those of a `datasets.Dataset`, as they are stored."""
    return _rows(name, dataset.with_format("arrow").iter(_ROWS_AT_ONCE), limits.MAX_FILE_BYTES)


def _rows(name: str, batches: Iterable[Any], stored_bytes: int) -> list[tuple[str, Any]]:
    import pyarrow

    rows: list[tuple[str, Any]] = []
    nbytes = 0
    for batch in batches:
        _check_size(name, nbytes := nbytes + batch.nbytes, stored_bytes)
        for at in range(len(batch) if batch.nbytes > limits.MAX_ROW_BYTES else 0):
            if batch.slice(at, 1).nbytes > limits.MAX_ROW_BYTES:
                raise limits.too_large(f"{name}, row {len(rows) + at + 1}")
        try:
            convert = arrow_values.converter(pyarrow.struct(list(batch.schema)))
            for stored in _stored_rows(batch):
                rows.append((f"{name}, row {len(rows) + 1}", convert(stored)))
        except (ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"{name}, row {len(rows) + 1}: {error}") from None
    return rows


def _stored_rows(batch: Any) -> Iterable[dict[str, Any]]:
    """If one cannot be made, as when its text is not UTF-8, those before it still come, so that it can be named."""
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError):
        return (batch.slice(at, 1).to_pylist()[0] for at in range(len(batch)))


def _check_size(name: str, nbytes: int, stored_bytes: int) -> None:
    if nbytes > limits.MAX_FILE_BYTES or is_bomb(nbytes, stored_bytes):
        raise InputError(f"{name} unpacks to {format_bytes(nbytes)} or more, which is over the limit for its size")
