"""The recipe for an MCP server's tools, against a real server."""

import socket
import subprocess
import sys
from pathlib import Path

from tests.support.episodes import call, save_chat_model, stage
from tests.sync.support import until

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_model_calls_the_servers_tools_and_is_told_its_errors(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MCP_URL", f"http://127.0.0.1:{port}/mcp")
    with subprocess.Popen([sys.executable, RECIPES / "mcp_calculator.py", str(port)]) as server:
        try:
            folder = save_chat_model(tmp_path)
            until(lambda: listens(port), 60)
            with stage(folder, tools=[f"{RECIPES / 'mcp_tools.py'}:tools"]) as set_up:
                played = set_up.play(None, call("add", a=2, b=3), call("add", a="two", b=3), "5")
                assert set_up.read(0).startswith("<bos><tool>add</tool>")
        finally:
            server.terminate()
    right, wrong = [message["content"] for message in played.messages if message["role"] == "tool"]
    assert right == "5" and "valid integer" in wrong
    assert (played.tool_calls, played.tool_errors) == (2, 1)
