"""Ask an OpenAI-compatible server for a reply, and wait while it is busy. No text that leaves here has its key."""

import asyncio
import contextlib
import email.utils
import math
import random
import time
from typing import Any
from urllib.parse import urlsplit

import httpx2
import msgspec

from shardwise.base.text import printable
from shardwise.errors import InputError, RunError
from shardwise.rl.rewards import judge_key
from shardwise.rl.rewards.settings import JudgeSettings
from shardwise.rl.workers.retries import retry_delay

_ENDPOINT = "/chat/completions"
_THIS_HOST = ("localhost", "127.0.0.1", "::1")
_BUSY = (408, 409, 429)  # beside the server's own errors
_LONGEST_QUOTE = 300
_REACH_SECONDS = 20.0


class NoAnswerError(Exception):
    """This request got no usable reply. Another may."""


class _ChatMessage(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _ChatMessage
    finish_reason: str | None = None


class _ChatCompletion(msgspec.Struct):
    choices: list[_Choice]


class ChatServer:
    """Use it on one event loop."""

    def __init__(self, settings: JudgeSettings, connections: int) -> None:
        assert settings.url
        self._settings, self._key = settings, judge_key.read(settings)
        given = urlsplit(settings.url)
        base = given.path.rstrip("/").removesuffix(_ENDPOINT)
        self._url, self._models_url = (given._replace(path=base + end).geturl() for end in (_ENDPOINT, "/models"))
        self._client = httpx2.AsyncClient(
            timeout=None,  # `ask` has one deadline for all of its work
            limits=httpx2.Limits(max_connections=connections, max_keepalive_connections=connections),
            trust_env=given.hostname not in _THIS_HOST,  # which no proxy could reach
        )
        self._not_before = 0.0  # from a Retry-After, which is meant for all requests
        self._trouble = ""  # the last that any request had
        self._jitter = random.Random()

    async def check_reachable(self) -> None:
        """Any answer will do, as not every server lists its models. This costs nothing, and sends no key."""
        try:
            await self._client.get(self._models_url, timeout=_REACH_SECONDS)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.InvalidURL) as error:
            raise InputError(f"judge.url: cannot reach {self._settings.url}: {self._describe(error)}") from None
        except httpx2.HTTPError:  # it is there, and busy
            pass

    async def ask(self, prompt: str, seconds: float) -> str:
        """The text of its reply. It is asked again while it is busy or out of reach, for so many seconds in all."""
        body = {
            **self._settings.options,
            "model": self._settings.model,
            "messages": [{"role": "user", "content": prompt}],
        }
        deadline, refusals = time.monotonic() + seconds, 0
        try:
            async with asyncio.timeout(seconds):
                while True:
                    await self._wait_for_turn(deadline, seconds)
                    if (response := await self._post(body)) is not None:
                        return self._text_of(response)
                    refusals += 1
                    await asyncio.sleep(retry_delay(refusals) * self._jitter.uniform(1, 1.5))
        except TimeoutError:
            last = f"; last, {self._trouble}" if refusals else ""
            raise NoAnswerError(f"it took over {seconds:g} s (scoring.timeout){last}") from None

    def without_key(self, text: str) -> str:
        """A server may repeat the key that it was sent."""
        return text.replace(self._key, "[key]") if self._key else text

    async def close(self) -> None:
        await self._client.aclose()

    async def _wait_for_turn(self, deadline: float, seconds: float) -> None:
        while (wait := self._not_before - time.monotonic()) > 0:
            if self._not_before > deadline:
                raise NoAnswerError(
                    f"it asks for a wait of {wait:.0f} s, past the {seconds:g} s of scoring.timeout; {self._trouble}"
                )
            await asyncio.sleep(wait)

    async def _post(self, body: dict[str, Any]) -> httpx2.Response | None:
        """None if it is to be asked again."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            response = await self._client.post(self._url, json=body, headers=headers)
        except httpx2.HTTPError as error:
            self._trouble = f"the request failed: {self._describe(error)}"
            return None
        if response.status_code not in _BUSY and not response.is_server_error:
            return response
        self._trouble = self._refusal(response)
        self._not_before = max(self._not_before, time.monotonic() + _retry_after(response))
        return None

    def _text_of(self, response: httpx2.Response) -> str:
        if remedy := self._remedy(response):  # every request would get this, so no group is dropped for it
            raise RunError(f"the judge at {self._settings.url} cannot be used: {self._refusal(response)}. {remedy}")
        if not response.is_success:
            raise NoAnswerError(self._refusal(response))
        try:
            choice = msgspec.json.decode(response.content, type=_ChatCompletion).choices[0]
        except (msgspec.DecodeError, UnicodeError, IndexError):
            raise NoAnswerError(f"its reply is no chat completion: {self._quote(response)}") from None
        if choice.finish_reason in ("length", "content_filter"):  # its last number is then not its verdict
            hint = "; raise judge.options.max_tokens" if choice.finish_reason == "length" else ""
            raise NoAnswerError(f"its answer was cut off ({choice.finish_reason}){hint}")
        return choice.message.content or ""

    def _remedy(self, response: httpx2.Response) -> str | None:
        if response.status_code in (401, 403):
            return f"{'Check' if self._key else 'Set'} the key in {self._settings.key_variable}"
        if response.status_code in (404, 405):
            return "Check judge.model, and judge.url, which usually ends with /v1"
        if 300 <= response.status_code < 400:
            return "A redirect is not followed; give judge.url the address that it leads to"
        return None

    def _refusal(self, response: httpx2.Response) -> str:
        return f"it answered {response.status_code}: {self._quote(response)}"

    def _quote(self, response: httpx2.Response) -> str:
        text = response.text
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # JSON has several ways to spell a key
            text = str(msgspec.json.decode(text))
        return printable(" ".join(self.without_key(text).split())[:_LONGEST_QUOTE])

    def _describe(self, error: Exception) -> str:
        return self.without_key(f"{type(error).__name__}: {error}".removesuffix(": "))


def _retry_after(response: httpx2.Response) -> float:
    """Seconds. The header has those, or a date."""
    text = response.headers.get("retry-after", "")
    try:
        seconds = float(text)
    except ValueError:
        date = email.utils.parsedate_tz(text)
        seconds = email.utils.mktime_tz(date) - time.time() if date else 0.0
    return seconds if math.isfinite(seconds) else 0.0
