"""Episodes a second on the agent demo's task, beside TRL's `GRPOTrainer` with the same model, tool and template."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from base import judged, print_machine, print_table, print_verdicts
from step import PROGRAMS, run, total

from shardwise.config.parsing import parse

DEMO = Path(__file__).parent.parent / "examples" / "agent"


def after_sft(folder: Path) -> Path:
    """The model that the demo's RL starts from, in a form that TRL loads too."""
    command = [sys.executable, "-m", "shardwise"]
    subprocess.run([*command, "train", DEMO / "sft.yaml", f"run.dir={folder / 'sft'}"], check=True)
    subprocess.run([*command, "export", folder / "sft", folder / "model"], check=True)
    return folder / "model"


def with_whole_schemas(folder: Path) -> Path:
    """The demo's template shows only a tool's name. This one shows its schema, as those of models with tools do."""
    template = (DEMO / "template.jinja").read_text()
    names = 'map(attribute="function.name")'
    assert names in template
    (folder / "template.jinja").write_text(template.replace(names, 'map("tojson")'))
    return folder / "template.jinja"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="an export of the demo's SFT run; by default one is made")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--schemas", action="store_true", help="put the tool's whole schema in the prompt")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model.path={options.model or after_sft(Path(folder))}", f"run.steps={options.steps}"]
        if options.schemas:
            settings.append(f"data.template={with_whole_schemas(Path(folder))}")
        rollout = parse([str(DEMO / "rl.yaml"), *settings]).rollout
        results = {program: run(program, *settings, config=DEMO / "rl.yaml")[0] for program in PROGRAMS}

    episodes = rollout.prompts * rollout.n * options.steps
    rates = {program: episodes / total([lines]) for program, lines in results.items()}
    rewards = [" ".join(f"{line['reward/mean']:.2f}" for line in lines) for lines in results.values()]
    rows = [["episodes a second", *(f"{rate:.2f}" for rate in rates.values())], ["reward of each step", *rewards]]
    print_table(["", *PROGRAMS], rows)
    print_verdicts([judged("episodes a second, times TRL's", rates["shardwise"] / rates["TRL"], "x", at_least=4)])


if __name__ == "__main__":
    main()
