"""`report.html`: one page with no scripts and no links, built from the run folder alone."""

from html import escape

from shardwise.run.folder import METRICS, VALIDATION, Line, RunFolder

_CURVES = {
    "reward/mean": "Reward",
    "val/reward/mean": "Validation reward",
    "length/mean": "Response length",
    "kl": "KL to the reference",
    "grad_norm": "Gradient norm",
    "logprob_gap": "Log-probability gap",
    "time/step": "Seconds a step",
    "memory/train/host": "Trainer's peak host bytes",
}
_WIDTH, _HEIGHT, _LEFT, _MARGIN, _MOST_POINTS = 340, 150, 62, 12, 600
_STYLE = """
body{font:15px system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:0 1em;color:#1f2328}
figure{display:inline-block;margin:0 1em 1em 0}text{font-size:11px;fill:#59636e}
table{border-collapse:collapse;width:100%}td,th{border-top:1px solid #d1d9e0;padding:.4em;text-align:left;
vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere}
"""


def write_report(folder: RunFolder) -> None:
    metrics, validation = folder.lines(METRICS), folder.lines(VALIDATION)
    figures = [_figure(title, key, validation if key.startswith("val/") else metrics) for key, title in _CURVES.items()]
    step = metrics[-1]["step"] if metrics else 0
    samples = sorted(folder.lines(f"samples/step-{step}.jsonl"), key=lambda sample: -sample["reward"])
    rows = [
        f"<tr><td>{each['reward']:.3g}<td>{escape(each['prompt'])}<td>{escape(each['completion'])}"
        for each in (samples[:2] + samples[2:][-2:])
    ]
    title = escape(folder.path.name)
    folder.write(
        "report.html",
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
        f"<h1>{title}</h1>{''.join(figures)}<h2>Best and worst samples of step {step}</h2>"
        f'<table><tr><th style="width:5em">Reward<th>Prompt<th>Completion{"".join(rows)}</table></html>\n',
    )


def _figure(title: str, key: str, lines: list[Line]) -> str:
    points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
    if not points:
        return ""
    (first, _), (last, _) = points[0], points[-1]
    low, high = min(value for _, value in points), max(value for _, value in points)
    right, bottom = _WIDTH - _MARGIN, _HEIGHT - 2 * _MARGIN
    path = " ".join(
        f"{_LEFT + (step - first) / (last - first or 1) * (right - _LEFT):.1f},"
        f"{bottom - (value - low) / (high - low or 1) * (bottom - _MARGIN):.1f}"
        for step, value in [*points[:: 1 + len(points) // _MOST_POINTS], points[-1]]
    )
    labels = [(_LEFT - 6, _MARGIN + 4, f"{high:.3g}"), (_LEFT - 6, bottom, f"{low:.3g}")]
    labels += [(_LEFT + 30, _HEIGHT - 6, f"step {first}"), (right, _HEIGHT - 6, str(last))]
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>' for x, y, text in labels)
    return (
        f'<figure><figcaption>{title}</figcaption><svg width="{_WIDTH}" height="{_HEIGHT}" role="img">{texts}'
        f'<polyline points="{path}" fill="none" stroke="#1f6feb" stroke-width="2" stroke-linecap="round"/>'
        "</svg></figure>"
    )
