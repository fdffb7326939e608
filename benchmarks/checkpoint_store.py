"""Save and restore 538 MB on an S3 server on loopback, beside torch.distributed.checkpoint with AWS's connector.

That is no dependency of ours: `pip install --no-deps s3torchconnector s3torchconnectorclient tenacity`.
"""

import os
import statistics
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from base import span
from checkpoint_speed import check_and_clear, make_states

import shardwise
from shardwise.weights.store import Store

ROUNDS = 3
_RANGE_BYTES = 16 << 20


def _through_the_connector(kind, url: str, **options):
    """Its writer or reader. They take no endpoint themselves, so each is given a client that has ours."""
    from s3torchconnector import S3ClientConfig
    from s3torchconnector._s3client import S3Client

    region, config = os.environ["AWS_REGION"], S3ClientConfig(force_path_style=True)
    storage = kind(region, url, **options)
    storage.fs._client = S3Client(region, endpoint=os.environ["AWS_ENDPOINT_URL"], s3client_config=config)
    return storage


def measure(environment: dict[str, str], url: str) -> dict[str, float]:
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    warnings.simplefilter("ignore")
    os.environ.update(environment, AWS_UNSIGNED_PAYLOAD="true")  # as the connector's is, and ours over TLS
    saved, resharded = make_states(("model",))
    store, plain = Store(url), f"plain-{dist.get_rank()}"
    flat = torch.ones(sum(each.to_local().nbytes for each in saved.values()), dtype=torch.uint8).numpy()
    ranges = {start: flat[start : start + _RANGE_BYTES] for start in range(0, len(flat), _RANGE_BYTES)}

    def plain_read() -> None:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(partial(store.read_into, plain), ranges, ranges.values()))

    def torch_save(threads: int) -> None:
        writer = _through_the_connector(S3StorageWriter, f"{url}/torch-{threads}", thread_count=threads)
        dcp.save(saved, storage_writer=writer)

    actions = {
        "plain write": lambda: store.write_parts(plain, ranges.values(), _RANGE_BYTES, 16),
        "plain read": plain_read,
        "save": lambda: shardwise.save(f"{url}/ours", state=saved),
        "restore": lambda: shardwise.restore(f"{url}/ours", state=resharded),
        "restore in one pass": lambda: shardwise.restore(f"{url}/ours", state=resharded, check_first=False),
        "torch save 1": partial(torch_save, 1),
        "torch save 4": partial(torch_save, 4),
        "torch restore": lambda: dcp.load(
            resharded, storage_reader=_through_the_connector(S3StorageReader, f"{url}/torch-1")
        ),
    }
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, action in actions.items():
            times[name].append(span(action))
            if "restore" in name:
                check_and_clear(saved, resharded)
        if dist.get_rank() == 0:
            store.delete_folder("")
        dist.barrier()
    return {name: statistics.median(each) for name, each in times.items()}
