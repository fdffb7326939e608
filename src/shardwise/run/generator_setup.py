"""Start a generator from the config."""

from pathlib import Path

from msgspec.structs import replace

from shardwise.base.sizes import parse_budget
from shardwise.config.sections import Config
from shardwise.rl.generator.keeper import Keeper
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.generator.settings import GeneratorSetup, WeightFiles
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
    adapter: Path | None = None,
    version: int = 0,
) -> Generator:
    """Start the replicas, without waiting for them.

    Args:
        longest: the most tokens that a prompt and its reply may have together.
        arrangement: how it shares its devices with the trainer; with none, it has them to itself.
        from_files: take the weights of `model_folder`, and with LoRA those of the folder `adapter`, as `version`.
            Requests are then served at once. Otherwise the generator needs a `Refit`.
    """
    files = WeightFiles(version, str(adapter) if adapter else None) if from_files else None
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
        files=files,
        transport=config.sync.transport,
        delta=config.sync.delta,
        relay=config.sync.relay,
        shares=arrangement.shares,
        deterministic=config.run.deterministic,
        memory=arrangement.generator_memory,
        records_routing=config.trainer.replay_routing and not from_files,
    )
    generator = Generator(workers, setup, placement, config.launch.timeout, ahead=bool(config.rollout.ahead))
    if from_files:
        Keeper(generator, config.launch.restarts).start()
    return generator
