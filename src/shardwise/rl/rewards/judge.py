"""`reward=judge`: the last number in what a language model says of a sample. The driver asks it, on a thread."""

import asyncio
import itertools
import math
from concurrent.futures import Future

from shardwise.base import threads
from shardwise.errors import InputError
from shardwise.rl.data.conversations import Messages
from shardwise.rl.data.examples import Example
from shardwise.rl.rewards.builtin import find_last_number
from shardwise.rl.rewards.chat_server import ChatServer, NoAnswerError
from shardwise.rl.rewards.judge_prompt import JudgePrompt
from shardwise.rl.rewards.messages import Score
from shardwise.rl.rewards.scorer import RewardFailedError
from shardwise.rl.rewards.settings import JUDGE, JudgeSettings, ScoringSettings
from shardwise.rl.workers.retries import retry_delay

_END_OF_THOUGHTS = "</think>"
_KEPT_CHARACTERS, _QUOTED_CHARACTERS = 1000, 200  # from an answer's end, where the verdict is
_CLOSING_SECONDS = 5.0


class JudgeReward:
    def __init__(self, settings: JudgeSettings, scoring: ScoringSettings) -> None:
        self.prompt = JudgePrompt(settings.prompt)
        self._scoring = scoring
        self._server = ChatServer(settings, scoring.concurrency)
        self._room = asyncio.Semaphore(scoring.concurrency)
        self._loop = threads.Loop("judge")

    def check_reachable(self) -> None:
        self._loop.submit(self._server.check_reachable()).result()

    def submit(self, example: Example, completion: str, messages: Messages) -> Future[Score]:
        """Cancelling the future ends the request."""
        return self._loop.submit(self._score(example, completion, messages))

    def close(self) -> None:
        try:
            self._loop.submit(self._server.close()).result(_CLOSING_SECONDS)
        finally:
            self._loop.close()

    async def _score(self, example: Example, completion: str, messages: Messages) -> Score:
        try:
            prompt = self.prompt.text(example, completion, messages)
        except InputError as error:
            raise RewardFailedError(str(error)) from None
        for failures in itertools.count(1):
            try:
                async with self._room:
                    return self._score_in(await self._server.ask(prompt, self._scoring.timeout))
            except NoAnswerError as error:
                if failures > self._scoring.retries:
                    raise RewardFailedError.after(failures, JUDGE, example.where, str(error)) from None
            await asyncio.sleep(retry_delay(failures))
        raise AssertionError

    def _score_in(self, answer: str) -> Score:
        verdict = answer.rpartition(_END_OF_THOUGHTS)[2].replace("\N{MINUS SIGN}", "-")
        number, shown = find_last_number(verdict), self._server.without_key(answer)
        if number is None or not math.isfinite(float(number)):
            raise NoAnswerError(f"its answer has no score: {shown[-_QUOTED_CHARACTERS:]!r}")
        return Score(float(number), notes={"answer": shown[-_KEPT_CHARACTERS:]})
