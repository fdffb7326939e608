"""An OpenAI-compatible server on loopback, whose replies a test decides."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    path: str
    authorization: str | None
    body: dict
    at: float

    @property
    def prompt(self):
        return self.body["messages"][0]["content"]


def says(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}, {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked = Asked(self.path, self.headers["Authorization"], body, time.monotonic())
        self.server.requests.append(asked)
        if (reply := self.server.answer(asked)) is None:  # the connection is dropped
            return
        status, content, headers = reply
        data = content.encode() if isinstance(content, str) else json.dumps(content).encode()
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def judge_server(answer):
    """`answer` gives a status, a body and headers for a request. The server has its `url`, and keeps the `requests`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
