from contextlib import ExitStack

import pytest

from shardwise.base.plugins import passed_from_python
from tests.support import episodes


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return episodes.save_chat_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture
def stage(chat_model, monkeypatch):
    """Makes a `Stage`. Its agent may be given as objects, which run in forked workers."""

    def named(value):
        if isinstance(value, str):
            return value
        monkeypatch.setitem(passed_from_python, f"<{id(value)}>", value)
        return f"<{id(value)}>"

    def make(folder=chat_model, **settings):
        for key in settings.keys() & {"environment", "rollout"}:
            settings[key] = named(settings[key])
        if "tools" in settings:
            settings["tools"] = list(map(named, settings["tools"]))
        return stack.enter_context(episodes.stage(folder, **settings))

    with ExitStack() as stack:
        yield make
