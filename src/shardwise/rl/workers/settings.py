"""The config's `launch` section."""

from typing import Annotated, Literal

from shardwise.base.settings import Count, CountOrZero, Positive, Section, Text, doc


class LaunchSettings(Section, frozen=True):
    backend: Annotated[Literal["local", "ray"], doc("what starts the workers")] = "local"
    address: Annotated[
        Text | None, doc("of a Ray cluster, or `auto`; by default `$RAY_ADDRESS`, else one is started on this host")
    ] = None
    nodes: Annotated[Count | None, doc("wait until the Ray cluster has this many nodes")] = None
    accelerators: Annotated[
        CountOrZero | None,
        doc("of each Ray node, so that they are asked for before any has joined; by default what the nodes have"),
    ] = None
    oversubscribe: Annotated[
        bool, doc("let several ranks share one accelerator if there are too few; slow, and meant for testing")
    ] = False
    colocate: Annotated[
        bool | None,
        doc("whether trainer and generator take turns on the same devices; by default if there are too few"),
    ] = None
    park: Annotated[
        bool | None,
        doc("whether each then frees the device for the other; by default unless both fit on an accelerator"),
    ] = None
    timeout: Annotated[Positive, doc("seconds that any one phase may take")] = 3600.0
    silence: Annotated[Positive, doc("seconds without a sign of life after which a worker counts as lost")] = 120.0
    restarts: Annotated[
        CountOrZero, doc("restarts of the trainer in all, and replacements of generator replicas in one step")
    ] = 3
