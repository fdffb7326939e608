"""The rewards and agents of a run's sources. Sources whose settings for one are the same share its workers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import msgspec

from shardwise.config.sections import Config
from shardwise.config.sources import DataSource
from shardwise.rl.agents.pool import EpisodePool
from shardwise.rl.data.examples import Example
from shardwise.rl.rewards.panel import Panel
from shardwise.run.agent_setup import start_episodes, warn_of_unused_reward
from shardwise.run.inputs import Inputs, needs_prompts


class UserCode(NamedTuple):
    """By source."""

    panels: dict[str, Panel]
    pools: dict[str, EpisodePool]

    @property
    def has_reward_models(self) -> bool:
        return any(panel.models for panel in self.panels.values())

    def opening(self, example: Example) -> Example:
        """The example as its episode's first turn renders it."""
        return self.pools[example.source_key].opening(example)


@contextmanager
def open_user_code(config: Config, inputs: Inputs) -> Iterator[UserCode]:
    """Load every reward and agent, and raise for one that could not work. No weights are read."""
    found = UserCode({}, {})
    panels: dict[bytes, Panel] = {}
    pools: dict[bytes, EpisodePool] = {}
    examples = defaultdict(list)
    for example in (*inputs.train, *inputs.val):
        examples[example.source_key].append(example)
    with ExitStack() as stack:
        for name, source in inputs.sources.items():
            own = source.config
            of_panel = msgspec.msgpack.encode([own.rewards, own.scoring, own.judge])
            of_pool = msgspec.msgpack.encode([own.agent, own.scoring.retries])
            with source.named_in_errors():
                if of_panel not in panels:
                    panels[of_panel] = stack.enter_context(closing(_start_panel(own, inputs)))
                if of_pool not in pools:
                    pools[of_pool] = stack.enter_context(closing(start_episodes(own, inputs)))
                found.panels[name], found.pools[name] = panels[of_panel], pools[of_pool]
                warn_of_unused_reward(own, found.pools[name])
                _check_rows(found.panels[name], source, examples[name], inputs)
        for panel in panels.values():
            if panel.judge and not config.run.dry:
                panel.judge.check_reachable()
        yield found


def _start_panel(config: Config, inputs: Inputs) -> Panel:
    weights = not config.run.dry
    return Panel(config.rewards, config.scoring, config.judge, config.launch.timeout, inputs.columns, weights=weights)


def _check_rows(panel: Panel, source: DataSource, examples: list[Example], inputs: Inputs) -> None:
    """An environment or a function makes its own conversation, of which nothing is known yet."""
    if not (examples and needs_prompts(source.config)):
        return
    if panel.judge:
        panel.judge.prompt.check(examples)
    for model in panel.models.values():
        new_tokens = max(inputs.sampling.max_new_tokens, inputs.val_sampling.max_new_tokens)
        model.check([(example, inputs.renderer.messages(example)) for example in examples], new_tokens)
