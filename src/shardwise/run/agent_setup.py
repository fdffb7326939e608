"""Start the pool of episodes that a config asks for."""

import logging

from shardwise.config.sections import Config
from shardwise.errors import InputError
from shardwise.rl.agents.episode import Model
from shardwise.rl.agents.orders import Rules
from shardwise.rl.agents.pool import EpisodePool
from shardwise.rl.rewards.builtin import BUILT_IN
from shardwise.run.inputs import Inputs

log = logging.getLogger(__name__)


def start_episodes(config: Config, inputs: Inputs) -> EpisodePool:
    """Loads and checks the config's agent, in its workers. Without one, no process is started."""
    if config.agent.tools and inputs.renderer.is_raw:
        raise InputError("agent.tools needs a chat template, which shows the model its tools; set data.template")
    rules = Rules(
        config.agent, config.data, inputs.room, config.model.path, str(inputs.model_folder), config.model.image_options
    )
    model = Model.of(rules, inputs.renderer, inputs.facts.tokenizer)
    return EpisodePool(model, config.scoring.retries, config.launch.timeout)


def warn_of_unused_reward(config: Config, pool: EpisodePool) -> None:
    if pool.description.gives_rewards and (own := [each for each in config.rewards if each not in BUILT_IN]):
        log.warning("agent.environment gives its own rewards, so the reward %s is not called", ", ".join(own))
