"""One's own training loop: sample, compute gradients, step, sync and save, on any layout."""

import logging
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import msgspec

from shardwise.config import checks
from shardwise.errors import CheckpointError, DamagedCheckpointError, InputError, listed
from shardwise.journal.checkpoints import PROVENANCE, critic_beside
from shardwise.rl.records.arrays import Reals
from shardwise.rl.records.datum import Datum
from shardwise.rl.records.trajectory import Trajectory
from shardwise.rl.trainer.messages import PassResult, StepResult
from shardwise.rl.trainer.roles import CRITIC, POLICY
from shardwise.run import api
from shardwise.run.given_rows import GivenRows
from shardwise.run.inputs import read_inputs
from shardwise.run.orders import Order
from shardwise.weights.checkpoint import manifest
from shardwise.weights.checkpoint.places import place_of, store_failures

if TYPE_CHECKING:  # these need transformers, which `from shardwise import *` must do without
    from shardwise.run.groups import Group
    from shardwise.run.team import Team
    from shardwise.run.workplace import Workplace

_COUNTS = "session"
_OUR_KEYS = (_COUNTS, PROVENANCE)  # in a checkpoint's `extra`

log = logging.getLogger(__name__)


class _Counts(msgspec.Struct):
    """What a session needs, beyond the trainer's state, to go on as if it had not stopped."""

    version: int = 0
    slots: int = 0  # rows that have been sampled since the last sync; with the version they decide the seeds
    updates: int = 0
    critic_updates: int = 0
    critic: str | None = None  # in a checkpoint that has one, a random mark that the critic's own has too


class BaseSession:
    """A trainer and a generator, and all that a loop asks of them. `shardwise train` runs on one."""

    def __init__(self, workplace: "Workplace", team: "Team") -> None:
        self._workplace, self._config, self._inputs = workplace, workplace.config, workplace.inputs
        self._rows = GivenRows(self._inputs)
        self._counts = _Counts()
        self._filled = False  # whether the trainer has weights
        self._unsynced = False  # whether they have changed since the last sync
        self.step = 0
        """That of the checkpoint last restored or saved."""
        self.team = team

    @property
    def version(self) -> int:
        """Of the weights that the generator samples from."""
        return self._counts.version

    @property
    def tokenizer(self) -> Any:
        return self._inputs.facts.tokenizer

    def restore(self) -> dict[str, Any] | None:
        """Go on from the newest whole checkpoint, and return its `extra`. With none, start from the model's files."""
        if self._filled:
            raise InputError("restore must come before a session's other calls")
        self.team.build()
        extra = self._restore_newest()
        if extra is None:
            self.team.trainer.load()
        else:
            self._counts = msgspec.convert(extra.get(_COUNTS, {"version": self.step}), _Counts)
        self._begin()
        return None if extra is None else {key: value for key, value in extra.items() if key not in _OUR_KEYS}

    def rollout(
        self, rows: Iterable[Mapping[str, Any] | str], function: Callable[..., Any] | None = None, n: int | None = None
    ) -> Future[list[list[Trajectory]]]:
        """Start to sample `n` scored episodes for each row. The future gives a list of them for each.

        Args:
            rows: each as a line of a prompt file would be, or just its prompt.
            function: an async function of a `Policy` and a row, in place of the config's agent. It runs here.
            n: by default `rollout.n`.
        """
        n = self._config.rollout.n if n is None else n
        if not _is_whole(n, least=1):
            raise InputError(f"rollout: n must be a whole number from 1, not {n!r}")
        if function is not None and not callable(function):
            raise InputError(f"rollout: function must be an async function of a policy and a row, not {function!r}")
        examples = self._rows.read(rows, for_own_function=function is not None)
        self._fill()
        counts = self._counts
        order = Order(
            examples, int(n), self._inputs.sampling, counts.version, counts.version + 1, counts.slots, function
        )
        counts.slots += len(examples)
        return self.team.sampler.start_all(order, _trajectories_of)

    def forward(self, data: Sequence[Datum], model: str = "policy") -> list[Reals]:
        """For each datum, its tokens' log-probabilities at `rollout.temperature`, and 0 where the weight is 0.

        `model` is `policy`, `reference` for the weights that the run began with, or `teacher`. With `critic`, each
        entry is the value of the state before that token; with `reward`, the classifier's logit for the whole datum.
        """
        self._fill()
        with self.team.training():
            return self.team.trainer.forward(data, model)

    def forward_backward(
        self, data: Sequence[Datum], loss: str = "ppo", model: str = "policy", *, logprobs: bool = False
    ) -> PassResult:
        """Add to the gradient that of the sum of each token's weight times its loss.

        Args:
            data: with the columns that the loss reads.
            loss: `ppo`, `gspo`, `cispo`, `sft` or `file.py:function`; for the critic, `value`.
            model: `policy` or `critic`.
            logprobs: whether the result also has what `forward` would give.
        """
        self._fill()
        with self.team.training():
            return self.team.trainer.forward_backward(data, loss, model, logprobs=logprobs)

    def optim_step(self, lr: float | None = None, model: str = "policy") -> StepResult:
        """Clip the gradient, apply it and clear it. By default `lr` follows the config's schedule, by these calls."""
        if lr is None:
            optim = self._config.critic_optim if model == CRITIC else self._config.optim
            done = self._counts.critic_updates if model == CRITIC else self._counts.updates
            lr = optim.lr_at(min(done + 1, self._inputs.steps), self._inputs.steps)
        self._fill()
        with self.team.training(updates=model == POLICY):
            result = self.team.trainer.optim_step(lr, model)
        if model == CRITIC:
            self._counts.critic_updates += 1
        else:
            self._counts.updates += 1
            self._unsynced = True
        return result

    def sync(self) -> int:
        """Hand the trainer's weights to the generator, as the next version. Returns that version."""
        self._fill()
        synced = self._after_a_sync()
        self.team.publish(synced.version)
        self._counts, self._unsynced = synced, False
        return synced.version

    def save(self, step: int, extra: Mapping[str, Any] | None = None) -> None:
        """Save the weights, the optimizer and `extra`, which is plain data, as `checkpoints/step-N`.

        A critic is saved first, as `checkpoints/critic-N`. The two are restored together or not at all.
        """
        if not _is_whole(step, least=0):
            raise InputError(f"save: step must be a whole number from 0, not {step!r}")
        if not isinstance(extra, Mapping | None):
            raise InputError(f"save: extra must be a mapping, not {type(extra).__name__}")
        if taken := [key for key in _OUR_KEYS if key in (extra or {})]:
            raise InputError(f"save: extra cannot have the key {listed(taken)}, which a checkpoint uses itself")
        checkpoints = self._workplace.checkpoints
        if (newest := max(checkpoints.existing(), default=0)) > step:
            raise InputError(f"save: step {step} would never be restored, as {checkpoints.path(newest)} comes after it")
        self._fill()
        self.begin_saving(int(step), extra or {}, background=self._config.checkpoint.background)
        checkpoints.prune(None)

    def begin_saving(self, step: int, extra: Mapping[str, Any], *, background: bool) -> None:
        """Save, with no check of the arguments, and remove no older checkpoint."""
        workplace, trainer = self._workplace, self.team.trainer
        workplace.folder.lock.check()
        # A restored session hands its weights to the generator at once, as this one's next sync would.
        counts = self._after_a_sync() if self._unsynced else self._counts
        counts = msgspec.structs.replace(counts, critic=secrets.token_hex(8) if trainer.has_critic else None)
        path = workplace.checkpoints.path(step)
        critic = (critic_beside(path), {CRITIC: counts.critic}) if counts.critic else None
        with self.team.training():
            provenance = msgspec.structs.replace(workplace.provenance, compute_dtype=trainer.compute_dtype())
            ours = msgspec.to_builtins({_COUNTS: counts, PROVENANCE: provenance})
            trainer.finish_saving()
            workplace.checkpoints.before_save(step)
            trainer.save(path, {**extra, **ours}, background=background, critic=critic)
        self.step = step
        workplace.checkpoints.note_saved()

    def _after_a_sync(self) -> _Counts:
        return msgspec.structs.replace(self._counts, version=self._counts.version + 1, slots=0)

    def _fill(self) -> None:
        """Give the trainer the model's own weights, unless it has some. Every call begins with this."""
        if self.team.closed:
            raise InputError("this session has been closed")
        if self._filled:
            return
        if self._workplace.checkpoints.existing():
            log.warning("%s has checkpoints, which this session ignores, as it did not restore", self._config.run.dir)
        self.team.build()
        self.team.trainer.load()
        self._begin()

    def _begin(self) -> None:
        if self._config.has_critic:
            self.team.trainer.load_critic()
        self._filled = True
        self.team.publish(self.version)

    def _restore_newest(self) -> dict[str, Any] | None:
        """The `extra` of the newest checkpoint that is whole. Damaged ones after it are set aside."""
        checkpoints, damaged = self._workplace.checkpoints, list[int]()
        for step, path in reversed(checkpoints.existing().items()):
            try:
                extra = self.team.trainer.restore(path)
                self._restore_critic(path, extra.get(_COUNTS, {}).get(CRITIC))
            except DamagedCheckpointError as error:
                log.warning("%s; falling back to the checkpoint before it", error)
                damaged.append(step)
                continue
            log.info("resuming from %s", path)
            for later in damaged:
                log.warning("step-%d is kept as %s", later, checkpoints.set_aside(later))
            self.step = step
            return extra
        if damaged:
            raise CheckpointError(f"no checkpoint is whole; remove {checkpoints.location} to start again")
        return None

    def _restore_critic(self, checkpoint: str, mark: str | None) -> None:
        """That of a checkpoint, if it has one and there can be a use for it."""
        trainer, path = self.team.trainer, critic_beside(checkpoint)
        if mark is None and self._config.has_critic:
            log.warning("%s was saved without a critic, so that starts from its model", checkpoint)
        if mark is None or not (self._config.has_critic or self._inputs.purpose == "own loop"):
            return
        with store_failures():
            if not (place_of(path, "checkpoint.url") / manifest.NAME).is_file():
                raise DamagedCheckpointError(f"{path} is missing")
        if trainer.restore(path, CRITIC).get(CRITIC) != mark:
            trainer.forget_critic()
            raise DamagedCheckpointError(f"{path} is from another save than {checkpoint}")


class Session(BaseSession):
    """Starts a trainer and a generator, for a loop of your own. Use it in a `with` block, from one thread.

    Args:
        config: as for `shardwise.train`, and so are the other arguments. `data.train` is optional.
    """

    def __init__(
        self,
        config: api.GivenConfig,
        *,
        reward: api.Functions | None = None,
        tools: api.Functions | None = None,
        environment: api.Factories | None = None,
        rollout: Callable[..., Any] | None = None,
    ) -> None:
        with api.as_our_errors("shardwise.Session"), ExitStack() as stack:
            parsed = stack.enter_context(
                api.configured(
                    config, reward=reward, tools=tools, environment=environment, rollout=rollout, needs_data=False
                )
            )
            if parsed.run.dry:
                raise InputError("run.dry is for `shardwise train`; a session always loads the model")
            checks.check_run_dir(parsed.run.dir)
            inputs = read_inputs(parsed, "own loop")
            from shardwise.run.team import Hooks, Team
            from shardwise.run.workplace import open_workplace

            workplace = stack.enter_context(open_workplace(parsed, inputs))
            super().__init__(workplace, stack.enter_context(closing(Team(workplace, Hooks()))))
            self._resources = stack.pop_all()

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Those of `data.train` or of the sources, in the form that `rollout` takes."""
        return self._rows.of_the_config()

    def close(self) -> None:
        """Wait for a save in the background, stop all workers, and free the run folder."""
        with self._resources.pop_all():
            if self._filled and self._config.checkpoint.background and not self.team.closed:
                self.team.trainer.finish_saving()
                self._workplace.checkpoints.prune(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._resources.close()
        else:
            self.close()


def _is_whole(value: object, *, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _trajectories_of(groups: list["Group | None"]) -> list[list[Trajectory]]:
    return [group.trajectories if group else [] for group in groups]
