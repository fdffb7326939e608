"""A real S3-compatible server on loopback (MinIO), and a proxy in front of it that misbehaves when told to.

obstore cannot be used in a fork of a process that has used it. `tests.support.processes` is safe, since
its processes fork from a server that has not.
"""

import contextlib
import http.client
import http.server
import importlib.util
import itertools
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

BUCKET = "tests"
KEY, SECRET = "loopback-user", "loopback-secret"
_numbers = itertools.count()


def environment(port):
    """With credentials and an endpoint, a client asks no cloud's metadata address."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def new_url():
    """A folder in the bucket that nothing has used."""
    return f"s3://{BUCKET}/{next(_numbers)}-{secrets.token_hex(3)}"


@contextlib.contextmanager
def server(parent=None):
    """Run MinIO with one empty bucket, whose files lie under `parent`. Gives its port."""
    program = Path(sys.prefix).parent / ".venv" / "minio" / "bin" / "minio"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(dir=parent) as home, Path(home, "log").open("w+") as log:
        Path(home, "data", BUCKET).mkdir(parents=True)
        settings = {
            "HOME": home,
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "on",  # or it sets gigabytes of buffers aside
            "MINIO_API_ODIRECT": "off",
        }
        # With --no-compat it computes no MD5, which would take most of its time.
        command = [program, "--quiet", "--no-compat", "server", "--address", f"127.0.0.1:{port}", f"{home}/data"]
        process = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], env=settings, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.03)
            yield port
        finally:
            process.kill()
            process.wait()


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as client:
        client.request("GET", "/minio/health/cluster")
        return client.getresponse().status == 200
    return False


def prepare_driver(environment, scratch):
    """For a run that `Runs.start` forks: gives it the store, and lets the workers that it forks use one too.

    A real run's workers are fresh interpreters. These load a second copy of obstore, which starts threads of its own.
    """
    from shardwise.weights import store

    os.environ.update(environment)
    copy = Path(tempfile.mkdtemp(dir=scratch))
    shutil.copytree(Path(importlib.util.find_spec("obstore").origin).parent, copy / "obstore")

    def use_copy():
        for name in [name for name in sys.modules if name.partition(".")[0] == "obstore"]:
            del sys.modules[name]
        sys.path.insert(0, str(copy))
        store._first_user = None

    os.register_at_fork(after_in_child=use_copy)


class Seen(NamedTuple):
    method: str
    path: str  # with its query
    sent: int  # the bytes of the request's body
    received: int  # and of the reply's


@dataclass
class _Fault:
    kind: object
    pattern: str
    times: float
    after: int
    seconds: float


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to the server, and notes each in `seen`."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.seen, self._faults, self._lock = [], [], threading.Lock()

    def inject(self, kind, pattern="", *, times=float("inf"), after=0, seconds=0.0):
        """Misbehave on `times` requests whose `METHOD /path?query` matches, once `after` such have passed.

        "503" and "expired" are answered without asking the server. "reset" ends the connection in the middle of
        the reply's body, and "lost" before the reply, when the server has acted. "slow" stops for `seconds` in the
        middle of the body. "flip" changes one bit of it. A function is called, and then the request goes through.
        """
        self._faults.append(_Fault(kind, pattern, times, after, seconds))

    def heal(self):
        self._faults.clear()

    def fault_for(self, request):
        with self._lock:
            for fault in self._faults:
                if fault.times > 0 and re.search(fault.pattern, request):
                    fault.after -= 1
                    if fault.after < 0:
                        fault.times -= 1
                        return fault
        return _Fault(None, "", 0, 0, 0)

    def handle_error(self, request, client_address):
        """A client that is killed or gives up is part of many tests."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    _REFUSALS = (
        ("503", 503, "<Code>SlowDown</Code><Message>Please reduce your request rate.</Message>"),
        ("expired", 400, f"<Code>ExpiredToken</Code><Message>The token has expired.</Message><Token>{SECRET}</Token>"),
    )

    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(sent := self.rfile.read(length)) < length:
            return self._reset()
        fault = self.server.fault_for(f"{self.command} {self.path}")
        if callable(fault.kind):
            fault.kind()
        status, headers, body = self._answer(fault.kind, sent)
        self.server.seen.append(Seen(self.command, self.path, len(sent), len(body)))
        if fault.kind == "lost" or (fault.kind == "reset" and not body):
            return self._reset()
        half = len(body) // 2
        if fault.kind == "flip" and body:
            body = body[:half] + bytes([body[half] ^ 1]) + body[half + 1 :]
        if not body:
            time.sleep(fault.seconds)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD" and body:
            self.wfile.write(body[:half])
            if fault.kind == "reset":
                return self._reset()
            time.sleep(fault.seconds)
            self.wfile.write(body[half:])
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self, kind, sent):
        for name, status, fields in self._REFUSALS:
            if kind == name:
                body = f"<Error>{fields}</Error>".encode()
                return status, {"Content-Length": len(body)}, body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream, 60)) as upstream:
            upstream.request(self.command, self.path, sent or None, dict(self.headers))  # `Host` is signed, so it stays
            reply = upstream.getresponse()
            headers, body = dict(reply.getheaders()), reply.read()
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(body)
        return reply.status, headers, body

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()


@dataclass
class Bucket:
    url: str  # of an empty folder
    environment: dict  # set in this process already; other processes must be given it
    proxy: Proxy | None = None

    def prepare(self, scratch):
        """What `Runs.attempt` takes as `prepare`."""
        return partial(prepare_driver, self.environment, scratch)


def _use(monkeypatch, port):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment(port).items():
        monkeypatch.setenv(name, value)
    return environment(port)


@pytest.fixture(scope="session")
def s3_port():
    with server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    return Bucket(new_url(), _use(monkeypatch, s3_port))


@pytest.fixture
def faulty_bucket(s3_port, monkeypatch):
    """A bucket behind a `Proxy`."""
    with Proxy(s3_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield Bucket(new_url(), _use(monkeypatch, proxy.port), proxy)
        proxy.shutdown()
