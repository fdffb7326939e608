"""Ray clusters whose nodes are the tests' hosts."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

NO_DISCOVERY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"  # or Ray looks for its own address through a public DNS server
# `ray start` refuses a second node under that switch, though every node here is told its address.
_RAY = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**{**vars(scripts.ray_constants), "ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


class Cluster:
    def __init__(self, hosts):
        self.hosts, self.address = hosts, f"{hosts[0].ip}:6379"
        self._home = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)  # short, for its sockets
        self._nodes = {}
        self.token = f"RAY_AUTH_TOKEN={secrets.token_hex(16)}"

    def __enter__(self):
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("{}")  # or it probes cloud metadata addresses
        head = ["--head", f"--port={self.address.partition(':')[2]}", "--include-dashboard=false"]
        for host in self.hosts:
            role = [*head, f"--temp-dir={self._home.name}"] if host is self.hosts[0] else [f"--address={self.address}"]
            command = [sys.executable, "-c", _RAY, "start", "--block", f"--node-ip-address={host.ip}", *role]
            command += ["--num-cpus=1", '--resources={"TPU": 0}', f"--object-store-memory={80 << 20}"]
            self._nodes[host] = subprocess.Popen(
                host.command(
                    f"HOME={self._home.name}", "RAY_USAGE_STATS_ENABLED=0", NO_DISCOVERY, self.token, *command
                ),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                env={**os.environ, "PYTHONUNBUFFERED": "1"},
            )
            for line in self._nodes[host].stdout:
                print(line, end="")
                if "Ray runtime started" in line:
                    break
            else:
                self.__exit__()
                raise AssertionError("a node did not start")
        return self

    @property
    def settings(self):
        return ["launch.backend=ray", f"launch.address={self.address}", f"launch.nodes={len(self.hosts)}"]

    def processes(self, host):
        with suppress(psutil.NoSuchProcess):
            node = psutil.Process(self._nodes[host].pid)
            return [node, *node.children(recursive=True)]
        return []

    def workers(self):
        """Each of shardwise's workers by name, with its host."""
        found = {}
        for host in self.hosts:
            for process in self.processes(host):
                with suppress(psutil.NoSuchProcess):
                    if "shardwise.rl.workers.serve" in (words := process.cmdline()):
                        found[words[words.index("shardwise.rl.workers.serve") + 2]] = host, process
        return found

    def kill(self, *hosts):
        for process in [process for host in hosts for process in self.processes(host)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def __exit__(self, *_):
        self.kill(*self._nodes)
        for node in self._nodes.values():
            node.wait()
            node.stdout.close()
        self._home.cleanup()
