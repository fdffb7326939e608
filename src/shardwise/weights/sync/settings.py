"""The config's `sync` section."""

from typing import Annotated, Literal

from shardwise.base.settings import Section, Size, Text, doc
from shardwise.base.sizes import DEFAULT_BUDGET


class SyncSettings(Section, frozen=True):
    mode: Annotated[Literal["staged", "direct"], doc("copy the shards at each push, or read them in place")] = "staged"
    slots: Annotated[
        Literal["auto", "device", "host"],
        doc("where staged copies rest; `auto` takes the accelerator if the run has one host and they fit"),
    ] = "auto"
    transport: Annotated[
        Literal["auto", "shm", "tcp", "nixl"], doc("how weights travel; `auto` takes the fastest that works")
    ] = "auto"
    budget: Annotated[Size, doc("limit on a rank's buffers for loading, syncing and checkpoints")] = DEFAULT_BUDGET
    url: Annotated[Text | None, doc("object storage that the weights travel through, in place of a connection")] = None
    delta: Annotated[bool, doc("send only the weights that have changed")] = False
    relay: Annotated[bool, doc("let replicas pass the weights on to each other, so the trainer sends them once")] = (
        False
    )
