"""What a run keeps through every restart of its trainer: its folder, its cluster, and the users' code's workers."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.journal.checkpoints import Checkpoints, open_checkpoints
from shardwise.journal.folder import KEPT_ORIGINAL, MODEL, RunFolder, naming_failures
from shardwise.run import origin
from shardwise.run.inputs import Inputs
from shardwise.run.launching import Site, open_site
from shardwise.run.origin import Provenance
from shardwise.run.preflight import examine_model
from shardwise.run.user_code import UserCode, open_user_code
from shardwise.weights.checkpoint import original
from shardwise.weights.checkpoint.assets import copy_assets
from shardwise.weights.checkpoint.original import Original


class Workplace(NamedTuple):
    config: Config
    inputs: Inputs
    site: Site
    user_code: UserCode | None  # None if nothing is sampled
    folder: RunFolder
    checkpoints: Checkpoints
    provenance: Provenance
    original: Original  # the model's own files


@contextmanager
def open_workplace(config: Config, inputs: Inputs) -> Iterator[Workplace]:
    """Check the model and the users' functions, and only then touch the run folder."""
    found = examine_model(inputs)
    assert found
    with ExitStack() as stack:
        user_code = stack.enter_context(open_user_code(config, inputs)) if inputs.samples else None
        site = stack.enter_context(open_site(config, samples=inputs.samples))
        folder = RunFolder(Path(config.run.dir))
        stack.callback(folder.lock.release)
        provenance = _begin(folder, inputs, found)
        checkpoints = stack.enter_context(closing(open_checkpoints(folder, config.checkpoint)))
        yield Workplace(config, inputs, site, user_code, folder, checkpoints, provenance, found)


def _begin(folder: RunFolder, inputs: Inputs, found: Original) -> Provenance:
    """Record what the run is made from, and keep what an export will need of the model's folder."""
    record = origin.of_start(inputs)
    record.write(folder)
    if not (origin.is_resuming(inputs.config) and (folder.path / KEPT_ORIGINAL).exists()):
        shutil.rmtree(folder.path / MODEL, ignore_errors=True)  # another model's template must not stay behind
        with naming_failures("write", folder.path / MODEL):
            copy_assets(inputs.model_folder, folder.path / MODEL)
            original.keep(found, folder.path / KEPT_ORIGINAL, parse_budget(inputs.config.sync.budget))
    return record.provenance()
