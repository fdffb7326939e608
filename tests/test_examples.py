import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_two_torchrun_hosts_feed_two_other_hosts(hosts):
    address = f"--address={hosts[0].ip}:7700"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={hosts[0].ip}"]
    commands = [
        *(
            hosts[node].command(*torchrun, f"--node-rank={node}", EXAMPLES / "own_trainer.py", address, "--readers=2")
            for node in (0, 1)
        ),
        *(host.command(sys.executable, EXAMPLES / "own_generator.py", address) for host in hosts[2:]),
    ]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(each, stdout=subprocess.PIPE, text=True)) for each in commands
        ]
        for process in processes:
            stack.callback(process.terminate)
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4
    assert len({re.search(r"version 3 sums to ([-\d.]+)", output)[1] for output in outputs}) == 1
    assert all("65918 bytes over tcp" in output for output in outputs[2:])
