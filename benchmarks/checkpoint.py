"""Checkpoints, loading and offload beside their peers."""

import argparse
import tempfile
from pathlib import Path

import checkpoint_store
from base import judged, print_machine, print_table, print_verdicts
from checkpoint_memory import BUDGET, LOADERS, load_rise, make_model, training_peak
from checkpoint_speed import measure, measure_stall

from tests.support import store as s3
from tests.support.processes import run_ranks

MIB = 1 << 20


def speed(folder: Path) -> list[list[str]]:
    times = run_ranks(2, measure, folder)[0]
    torch_save = min(times["torch save 1"], times["torch save 2"])
    rows = {
        "save": (times["save"], torch_save, times["plain write"]),
        "resharded restore": (times["restore"], times["torch restore"], None),
    }
    print_table(
        ["Seconds", "shardwise", "torch.distributed.checkpoint", "one plain write"],
        [[name, *(f"{each:.3f}" if each else "" for each in row)] for name, row in rows.items()],
    )
    return [
        judged("save, faster than torch's", torch_save / times["save"], "x", at_least=2.5),
        judged("resharded restore, faster than torch's", times["torch restore"] / times["restore"], "x", at_least=4),
    ]


def stall(folder: Path) -> list[list[str]]:
    times = run_ranks(2, measure_stall, folder)[0]
    print(f"\nA background save stalls for {times['stall']:.3f} s, and one copy takes {times['one copy']:.3f} s")
    return [judged("stall of a background save, in copies", times["stall"] / times["one copy"], "x", at_most=1.3)]


def store(folder: Path) -> list[list[str]]:
    with s3.server(folder) as port:
        times = run_ranks(2, checkpoint_store.measure, s3.environment(port), s3.new_url())[0]
    torch_save = min(times["torch save 1"], times["torch save 4"])
    rows = {
        "save": (times["save"], torch_save, times["plain write"]),
        "resharded restore": (times["restore"], times["torch restore"], times["plain read"]),
        "resharded restore, check_first=False": (
            times["restore in one pass"],
            times["torch restore"],
            times["plain read"],
        ),
    }
    print_table(
        ["Seconds on the store", "shardwise", "torch.distributed.checkpoint", "one plain upload or download"],
        [[name, *(f"{each:.2f}" for each in row)] for name, row in rows.items()],
    )
    return [
        judged(f"store: {name}, faster than torch's", row[1] / row[0], "x", at_least=2) for name, row in rows.items()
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
    parts = {part.__name__: part for part in (speed, stall, store, loading, offload)}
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
