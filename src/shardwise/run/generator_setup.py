"""Start a generator from the config."""

from pathlib import Path

from msgspec.structs import replace

from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.generator.settings import GeneratorSetup
from shardwise.rl.workers.placement import Placement
from shardwise.rl.workers.workers import Workers
from shardwise.run.footprint.memory import Arrangement


def start_generator(
    workers: Workers,
    config: Config,
    model_folder: Path,
    placement: Placement,
    longest: int,
    *,
    arrangement: Arrangement | None = None,
    from_files: bool = False,
) -> Generator:
    """With no `arrangement`, it has its devices to itself."""
    arrangement = arrangement or Arrangement(parks=False)
    setup = GeneratorSetup(
        model=replace(config.model, path=str(model_folder)),
        generator=config.generator,
        lora=config.lora,
        name="",
        devices=[],
        budget=parse_budget(config.sync.budget),
        longest=longest,
        sleeps=arrangement.parks,
        from_files=from_files,
        transport=config.sync.transport,
        deterministic=config.run.deterministic,
        memory=arrangement.generator_memory,
    )
    return Generator(workers, setup, placement, config.launch.timeout, beside_trainer=bool(config.rollout.ahead))
