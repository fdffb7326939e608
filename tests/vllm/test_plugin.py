"""The load format, without an engine."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shardwise import InputError
from shardwise.weights.checkpoint.safetensors import open_weights
from tests.support.processes import Process, free_port

COMMIT = "ab" * 20
READ = """
import sys
from shardwise.serving.files import read_headers
print(sorted((piece.name, piece.shape, piece.dtype) for piece in read_headers("org/name", *sys.argv[1:])))
"""


def listing(folder):
    return str(sorted((piece.name, piece.shape, piece.dtype) for piece in open_weights(folder)[0].pieces))


def read_headers(revision, download_dir, **variables):
    """In a new interpreter, as the hub's client reads its variables when it is imported."""
    command = [sys.executable, "-c", READ, revision, download_dir]
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()[-1]


def read_from_a_hub(folder, home):
    """A hub on loopback, with one model at one revision. Returns what was read, and the bytes that it sent."""
    content, sent = (folder / "model.safetensors").read_bytes(), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(b"", len(content))

        def do_GET(self):
            first, _, last = self.headers.get("Range", f"bytes=0-{len(content)}").removeprefix("bytes=").partition("-")
            part = content[int(first) : int(last) + 1]
            self.answer(part, len(part))

        def answer(self, body, length):
            found = self.path == "/org/name/resolve/old/model.safetensors"
            self.send_response(200 if found else 404)
            headers = {"Content-Length": length, "ETag": "e"} if found else {"X-Error-Code": "EntryNotFound"}
            for name, value in {**headers, "X-Repo-Commit": COMMIT}.items():
                self.send_header(name, value)
            self.end_headers()
            sent.append(self.wfile.write(body if found else b""))

    with HTTPServer(("127.0.0.1", free_port()), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        read = read_headers("old", "", HF_ENDPOINT=endpoint, HF_HOME=str(home), HF_HUB_OFFLINE="0", NO_PROXY="*")
    return read, sum(sent)


def test_only_the_headers_of_the_revision_come_from_the_hub(tiny, tmp_path, host):
    folder = tiny(vocab_size=40_000)
    with Process(host) as process:
        read, sent = process.call(read_from_a_hub, folder, tmp_path)
    assert read == listing(folder)
    assert sent < (folder / "model.safetensors").stat().st_size / 20


@pytest.mark.all_pairs
def test_offline_the_headers_come_from_the_download_dir(tiny, tmp_path, host):
    snapshots = tmp_path / "downloads" / "models--org--name" / "snapshots"
    snapshots.mkdir(parents=True)
    (snapshots / COMMIT).symlink_to(tiny())
    with Process(host) as process:
        read = process.call(read_headers, COMMIT, tmp_path / "downloads", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1")
    assert read == listing(tiny())


def ask_for_the_format(version):
    import vllm
    from vllm.config.load import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    from shardwise.serving.plugin import register

    vllm.__version__ = version
    register()
    get_model_loader(LoadConfig(load_format="dummy"))
    get_model_loader(LoadConfig(load_format="shardwise", model_loader_extra_config={"driven": True}))


def test_an_old_vllm_is_refused_when_it_asks_for_the_format(host):
    with Process(host) as process, pytest.raises(InputError, match=r"vLLM 0\.28\.0 is too old"):
        process.call(ask_for_the_format, "0.28.0")
