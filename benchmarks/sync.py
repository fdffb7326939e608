"""Weight sync beside the limit and its peers. Needs about 18 GiB, and root for the part between hosts."""

import argparse

import torch
from base import judged, print_machine, print_table, print_verdicts
from sync_host import measure
from sync_network import deltas, fan_out
from sync_states import SHAPES

from tests.support.processes import run_ranks

WAYS = ["direct", "no protocol, direct", "staged", "no protocol, staged", "gather and broadcast", "checkpoint in RAM"]
TCP = {"tcp": "TCP, resharding", "tcp, same cut": "TCP, same cut"}


def host_verdicts(results: dict) -> list[list[str]]:
    rows = []
    for kind, times in results.items():
        ratio = {way: seconds / limit for way, (seconds, limit) in times.items()}
        rows += [
            judged(f"{kind}: direct, in copies", ratio["direct"], "x", at_most=1.8 if "MoE" in kind else 1.4),
            judged(f"{kind}: staged, in copies", ratio["staged"], "x", at_most=3 if "MoE" in kind else 2.6),
        ]
        if "MoE" not in kind:
            rows.append(judged(f"{kind}: direct push alone, of one copy", 100 * ratio["direct push"], "%", at_most=5))
        for peer in [way for way in WAYS[4:] if way in times]:
            speed_up = times[peer][0] / times["staged"][0]
            rows.append(judged(f"{kind}: staged, faster than {peer}", speed_up, "x", at_least=5))
        for way, label in TCP.items():
            least = 70 if "MoE" in kind else 85
            rows.append(judged(f"{kind}: {label}, of a bare socket's rate", 100 / ratio[way], "%", at_least=least))
    if {"dense", "dense x10"} <= results.keys():
        small, large = (sum(torch.Size(shape).numel() for shape in SHAPES[k].values()) for k in ("dense", "dense x10"))
        for way in ("direct", "staged"):
            growth = (results["dense x10"][way][0] / large) / (results["dense"][way][0] / small)
            rows.append(
                judged(f"{way}: rise in time per byte at ten times the size", 100 * growth - 100, "%", at_most=15)
            )
    return rows


def network_verdicts() -> list[list[str]]:
    delta = deltas()
    print(f"\nAt 1 Gbit/s: full {delta['full']:.2f} s; a delta's fetch {delta['fetch']:.3f} s")
    print(f"Its pause {1e3 * delta['pause']:.1f} ms; one copy {1e3 * delta['copy']:.1f} ms")
    speed_up = delta["full"] / (delta["fetch"] + delta["pause"])
    return [
        judged("delta bytes, largest of 12 AdamW steps, of a full sync", 100 * delta["share"], "%", at_most=2),
        judged("delta at 1 Gbit/s, faster than full", speed_up, "x", at_least=10),
        judged(
            "pause for a fetched delta, with its proof, in copies", delta["pause"] / delta["copy"], "x", at_most=1.5
        ),
        judged("trainer's bytes out to 8 replicas", fan_out(), " models", at_most=1.5),
    ]


def draw(results: dict, path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, len(results), figsize=(11, 2.8), sharey=True, squeeze=False, layout="constrained")
    for axis, (kind, times) in zip(axes[0], results.items(), strict=True):
        ratios = [times[way][0] / times[way][1] for way in WAYS]
        labels = [f"shardwise, {way}" if way in ("direct", "staged") else way for way in WAYS]
        colours = ["#1f6feb" if label.startswith("shardwise") else "#afb8c1" for label in labels]
        axis.bar_label(axis.barh(labels, ratios, color=colours), [f"{ratio:.1f}" for ratio in ratios], padding=3)
        axis.set(title=kind, xscale="log", xlim=(1, 5 * max(ratios)), xlabel="time, in copies of the same bytes")
    axes[0, 0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SHAPES, "network"], default=[*SHAPES, "network"])
    parser.add_argument("--rounds", type=int, default=41, help="of each way; at most 7 for the largest state")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--chart", help="write an SVG here")
    peers.add_argument("--no-peers", action="store_true", help="time only ours and the limits, which is much quicker")
    options = parser.parse_args()
    print_machine()
    kinds = [kind for kind in SHAPES if kind in options.only]
    results = {}
    for kind in kinds:
        rounds = min(7, options.rounds) if kind == "dense x10" else options.rounds
        results[kind] = run_ranks(4, measure, kind, rounds, not options.no_peers)[0]
    if results:
        rows = [["one `copy_`", *(f"{1e3 * times['direct'][1]:.1f}" for times in results.values())]]
        for way in ["direct", "staged"] if options.no_peers else WAYS:
            rows.append([way, *(f"{1e3 * t[way][0]:.1f} ({t[way][0] / t[way][1]:.2f}x)" for t in results.values())])
        for way, label in TCP.items():
            rows.append([label, *(f"{1e3 * t[way][0]:.1f} ({t[way][1] / t[way][0]:.0%})" for t in results.values())])
        print_table(["Milliseconds", *results], rows)
    if options.chart:
        draw(results, options.chart)
    print_verdicts(host_verdicts(results) + (network_verdicts() if "network" in options.only else []))


if __name__ == "__main__":
    main()
