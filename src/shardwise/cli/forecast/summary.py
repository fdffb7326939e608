"""The forecast as plain data, and as text."""

import logging
from pathlib import Path
from typing import Any

from shardwise.base.sizes import format_bytes
from shardwise.cli.forecast.devices import SIDES, device_count, occupancy_of
from shardwise.cli.forecast.search import find_remedy
from shardwise.cli.forecast.traffic import forecast_traffic
from shardwise.config.sections import Config
from shardwise.run import origin
from shardwise.run.footprint.layouts import Layouts, Outlines
from shardwise.run.footprint.memory import PHASES, Need, total_bytes
from shardwise.run.inputs import read_inputs
from shardwise.weights import device

_ASSUMED_PROMPT_TOKENS = 1024
_USUAL_DEVICES_A_HOST = 8

log = logging.getLogger(__name__)


def forecast(config: Config, *, has_data: bool, bandwidth: int, device_memory: int | None) -> dict[str, Any]:
    folder = origin.locate_model(config, weights=False)
    dtype = device.compute_dtype(config.model.dtype, device.current())
    if config.model.dtype == "auto" and device.current() == device.HOST:
        log.info("model.dtype=auto is float32 on this machine; to plan for accelerators, set model.dtype=bfloat16")
    outlines, longest = Outlines.of(folder, config, dtype), _longest(config, folder, has_data)
    layouts = Layouts(outlines, config)
    traffic, occupancy = forecast_traffic(layouts), occupancy_of(layouts, longest)
    items, peak = occupancy.items, max(occupancy.totals("device"))
    remedy = find_remedy(outlines, config, longest, device_memory) if device_memory and peak > device_memory else None
    sent, received = traffic.sent, traffic.received
    links = [
        [rank, reader, nbytes] for reader, each in enumerate(traffic.links) for rank, nbytes in sorted(each.items())
    ]
    peaks = {side: {phase: total_bytes(items, side, phase, "device") for phase in PHASES} for side in SIDES}
    gathered = traffic.model_bytes * (config.trainer.ranks - 1) // config.trainer.ranks
    return {
        "parameters": sum(each.numel() for each in outlines.policy.model.parameters()),
        "dtype": device.dtype_name(dtype),
        "longest_sample": longest,
        "memory": [item._asdict() for item in items],
        "device_bytes": peaks,
        "peak_device_bytes": peak,
        "fits": peak <= device_memory if device_memory else None,
        "devices": device_count(config),
        "remedy": remedy._asdict() if remedy else None,
        "sync_bytes": sum(received),
        "sent": sent,
        "received": received,
        "links": links,
        "busiest_link": max(links, key=lambda link: link[2]),
        "bandwidth": bandwidth,
        "sync_seconds": max(*sent, *received) / bandwidth,
        "gather_and_broadcast": {  # at its best: the two overlap, and every receiver passes on what it gets
            "bytes": gathered + traffic.model_bytes * len(received),
            "seconds": traffic.model_bytes / bandwidth,
        },
    }


def as_text(found: dict[str, Any]) -> str:
    items, sent, received = [Need(**each) for each in found["memory"]], found["sent"], found["received"]
    lines = [f"{found['parameters']:,} parameters, computing in {found['dtype']}"]
    for side in SIDES:
        lines += ["", f"{'Memory of the fullest ' + side + ' rank':<50}" + "".join(f"{phase:>12}" for phase in PHASES)]
        rows = [
            (f"{each.what}, on the {each.place}", [each.nbytes * (phase in each.phases) for phase in PHASES])
            for each in items
            if each.side == side
        ]
        rows += [
            (f"in all, on the {place}", [total_bytes(items, side, phase, place) for phase in PHASES])
            for place in ("device", "host")
        ]
        lines += [
            f"  {name:<48}" + "".join(f"{format_bytes(each) if each else '-':>12}" for each in sizes)
            for name, sizes in rows
        ]
    verdict = {None: "", True: ": it fits", False: ": it does NOT fit"}[found["fits"]]
    (rank, reader, nbytes), theirs = found["busiest_link"], found["gather_and_broadcast"]
    lines += [
        "",
        f"The fullest device holds {format_bytes(found['peak_device_bytes'])}{verdict}. Activations are an estimate.",
        *_advice(found),
        "",
        f"One sync moves {format_bytes(found['sync_bytes'])}, over {len(found['links']):,} links between ranks",
        f"  a link:           {format_bytes(found['sync_bytes'] / len(found['links']))} on average",
        f"  busiest link:     {format_bytes(nbytes)}, from trainer rank {rank} to generator rank {reader}",
        f"  busiest sender:   {format_bytes(max(sent))}, {max(sent) * len(sent) / sum(sent):.2f} times the mean",
        f"  busiest receiver: {format_bytes(max(received))}",
        f"At {format_bytes(found['bandwidth'])}/s for each rank, that takes {found['sync_seconds']:.3g} s.",
        f"Gather-and-broadcast moves {format_bytes(theirs['bytes'])}, and takes at least {theirs['seconds']:.3g} s.",
    ]
    return "\n".join(lines)


def _advice(found: dict[str, Any]) -> list[str]:
    if found["fits"] is not False:
        return []
    if not (remedy := found["remedy"]):
        return ["No layout was found that fits. Shorter samples, LoRA or a quantised generator would take less."]
    settings = [f"{key}={str(value).lower()}" for key, value in remedy["settings"].items()]
    lines = [
        f"With these settings it fits on {remedy['devices']:,} devices, "
        f"and the fullest holds {format_bytes(remedy['peak_device_bytes'])}:",
        f"  {' '.join(settings)}",
    ]
    if (tp := remedy["settings"].get("generator.tp", 1)) > _USUAL_DEVICES_A_HOST:
        lines.append(f"A generator replica must be on one host, so that takes hosts with {tp} devices.")
    return lines


def _longest(config: Config, folder: Path, has_data: bool) -> int:
    if has_data and any(folder.glob("tokenizer*")):
        return read_inputs(config, weights=False).longest
    if not config.data.max_prompt_tokens:
        log.info(
            "with no data or tokenizer, prompts are taken to have %d tokens (data.max_prompt_tokens)",
            _ASSUMED_PROMPT_TOKENS,
        )
    return (config.data.max_prompt_tokens or _ASSUMED_PROMPT_TOKENS) + config.rollout.max_new_tokens
