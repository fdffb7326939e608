"""Checkpoints, loading and offload beside their peers."""

import argparse
import tempfile
from pathlib import Path

from base import judged, print_machine, print_table, print_verdicts
from checkpoint_memory import BUDGET, LOADERS, load_rise, make_model, training_peak
from checkpoint_speed import measure

from tests.support.processes import run_ranks

MIB = 1 << 20


def speed(folder: Path) -> list[list[str]]:
    times = run_ranks(2, measure, folder)[0]
    torch_save = min(times["torch save 1"], times["torch save 2"])
    rows = {
        "save": (times["save"], torch_save, times["plain write"]),
        "resharded restore": (times["restore"], times["torch restore"], None),
        "stall of a background save": (times["stall"], None, times["one copy"]),
    }
    print_table(
        ["Seconds", "shardwise", "torch.distributed.checkpoint", "one plain write, or one copy"],
        [[name, *(f"{each:.3f}" if each else "" for each in row)] for name, row in rows.items()],
    )
    return [
        judged("save, faster than torch's", torch_save / times["save"], "x", at_least=2.5),
        judged("resharded restore, faster than torch's", times["torch restore"] / times["restore"], "x", at_least=4),
        judged("stall of a background save, in copies", times["stall"] / times["one copy"], "x", at_most=1.5),
    ]


def loading(folder: Path) -> list[list[str]]:
    make_model(folder)
    worst = {loader: max(run_ranks(4, load_rise, loader, folder)) for loader in LOADERS}
    rows = [[loader, f"{rise / MIB:.0f}", f"{shards / MIB:.0f}"] for loader, (rise, shards) in worst.items()]
    print_table(["Loading on 4 ranks", "Highest rise of a rank, MiB", "Its shards, MiB"], rows)
    rise, shards = worst["shardwise.load"]
    return [judged("load: rise beyond the shards", (rise - shards) / MIB, " MiB", at_most=BUDGET / MIB)]


def offload(folder: Path) -> list[list[str]]:
    (resident, moments), (on_disk, _) = (training_peak(tier, folder) for tier in ("none", "disk"))
    print(f"\nTrainer's peak in MiB: {resident / MIB:.0f}, and {on_disk / MIB:.0f} with the moments on disk")
    return [judged("fall in peak memory, of the moments' size", 100 * (resident - on_disk) / moments, "%", at_least=80)]


def main() -> None:
    parts = {part.__name__: part for part in (speed, loading, offload)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    options = parser.parse_args()
    print_machine()
    verdicts = []
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            verdicts += parts[name](Path(folder))
    print_verdicts(verdicts)


if __name__ == "__main__":
    main()
