"""Keep a generator sampling: replace a replica that is lost, and set going those that are at rest."""

import logging
import threading
from collections.abc import Callable

from shardwise.base import threads
from shardwise.errors import RunError
from shardwise.rl.generator.replica import Replica
from shardwise.rl.generator.replicas import Generator
from shardwise.rl.workers.remote import Result
from shardwise.rl.workers.workers import WorkerLostError

_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class Keeper:
    """As it is, this serves a generator that has its weights from files. One that pulls them needs a subclass."""

    def __init__(self, generator: Generator, restarts: int) -> None:
        self._generator, self._restarts = generator, restarts
        self._exclusive = threading.RLock()  # over all that changes which replicas there are, and what they hold
        self._losses = 0

    def start(self) -> None:
        """Attend to the generator on a thread, until it ends. An error here ends it."""
        threads.start("keep", self._keep, errors_to=self._generator.failures)

    def _keep(self) -> None:
        while not self._generator.ended:
            self._generator.wait_for(self._is_due, _POLL_SECONDS)
            with self._exclusive:
                self._recovering(self._attend)

    def _is_due(self) -> bool:
        """Whether replicas could go on now. It must be quick, and take no lock."""
        return bool(self._generator.at_rest())

    def _attend(self) -> None:
        self._generator.check()
        if self._is_due():
            self._set_going()

    def _set_going(self) -> None:
        self._generator.resume(self._generator.at_rest())

    def _recovering(self, action: Callable[[], Result]) -> Result:
        """Do `action`. If a replica is lost meanwhile, it is replaced and `action` is done again."""
        while True:
            try:
                return action()
            except WorkerLostError as error:
                lost = next((each for each in self._generator.replicas if each.remote is error.worker), None)
                if lost is None:
                    raise
                if self._losses >= self._restarts:
                    raise RunError(f"{error}\nlaunch.restarts allows no more replacements in this step") from None
                log.warning("%s; starting another", error.summary)
                self._losses += 1
                self._replace(lost)

    def _replace(self, lost: Replica) -> None:
        self._generator.replace(lost)
