"""Whole steps of `shardwise train` on one GPU, beside TRL's `GRPOTrainer`, or without TRL a plain transformers loop."""

import json
import random
import statistics
import string
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from base import judged, print_table, print_verdicts

HERE = Path(__file__).parent
PROGRAMS = {
    "shardwise": ["-m", "shardwise", "train"],
    "TRL": [HERE / "step_trl.py"],
    "a plain transformers loop": [HERE / "step_plain.py"],
}
STEPS = 3  # the first is not counted, as it compiles and allocates
PROMPT_TOKENS = range(128, 384)
SETTINGS = "rollout.prompts=32 rollout.n=8 rollout.max_new_tokens=256 trainer.micro_batch_tokens=6144"
REHEARSED = "rollout.prompts=2 rollout.n=4 rollout.max_new_tokens=6"
# Every group's rewards vary, so that neither side can leave a sample out.
REWARD = "import zlib\n\ndef reward(completion, row):\n    return zlib.crc32(completion.encode()) / 2**32\n"


def measure(folder: Path, rehearse: bool) -> None:
    peers = ["TRL"] if find_spec("trl") and find_spec("datasets") else []
    if rehearse or not peers:
        peers.append("a plain transformers loop")
    ours = steps_of("shardwise", folder, rehearse)
    phases = ("time/step", "time/generate", "time/score", "time/train", "time/sync")
    print_table(["shardwise", "Seconds"], [[key, f"{mean(ours, key):.3f}"] for key in phases])
    print_verdicts([judged("sync, of the step", 100 * mean(ours, "time/sync") / mean(ours), "%", at_most=1)])
    for peer in peers:
        theirs = mean(steps_of(peer, folder, rehearse))
        print_verdicts(
            [judged(f"a step, faster than the {theirs:.3g} s of {peer}", theirs / mean(ours), "x", at_least=4)]
        )


def steps_of(program: str, model: Path, rehearse: bool) -> list[dict]:
    with tempfile.TemporaryDirectory(prefix="shardwise-") as scratch:
        folder, stream = Path(scratch), random.Random(0)
        with (folder / "prompts.jsonl").open("w") as file:
            for _ in range(32 * STEPS):
                letters = stream.choices(string.ascii_lowercase, k=stream.choice(PROMPT_TOKENS))
                file.write(json.dumps({"prompt": "".join(letters), "answer": "none"}) + "\n")
        (folder / "reward.py").write_text(REWARD)
        (folder / "run").mkdir()
        settings = [
            f"model.path={model}",
            f"data.train={folder / 'prompts.jsonl'}",
            f"reward={folder / 'reward.py'}:reward",
            f"run.dir={folder / 'run'}",
            f"run.steps={STEPS}",
            "trainer.gradient_checkpointing=false",
            *(REHEARSED if rehearse else SETTINGS).split(),
        ]
        subprocess.run([sys.executable, *PROGRAMS[program], *settings], check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()][1:]


def mean(lines: list[dict], key: str = "time/step") -> float:
    return statistics.fmean(line[key] for line in lines)
