from html import escape

from shardwise.base.text import printable
from shardwise.journal.folder import HIGHLIGHTS, METRICS, VALIDATION, Line, RunFolder
from shardwise.journal.progress import PHASES
from shardwise.journal.report import charts

_GIB = 2**30
_MOST_STEPS_SHOWN, _LONGEST_TEXT = 2000, 2000
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root{color-scheme:light dark}body{font:15px system-ui,sans-serif;max-width:1120px;margin:2em auto;padding:0 1em}
main{display:grid;grid-template-columns:repeat(auto-fill,minmax(330px,1fr));gap:1.2em}figure{margin:0}
figure.wide{grid-column:1/-1}figcaption{font-weight:600}figcaption span{font-weight:400;font-size:12px;margin-left:.7em;
white-space:nowrap;display:inline-block}svg{width:100%}text{font-size:11px;fill:#7a828c}line{stroke:#8884}
summary{cursor:pointer;padding:.2em 0}table{border-collapse:collapse;width:100%;table-layout:fixed;margin-bottom:1em}
td,th{border-top:1px solid #8884;padding:.4em;text-align:left;vertical-align:top;white-space:pre-wrap;
overflow-wrap:anywhere}td+td{font:13px ui-monospace,monospace}th:first-child{width:6em}
"""


def highlights(samples: list[Line]) -> Line:
    """A step's best and worst sample, short enough that a long run's page stays small."""

    def shortened(sample: Line) -> Line:
        texts = {key: sample[key] for key in ("prompt", "completion")}
        half = _LONGEST_TEXT // 2
        cut = {
            key: f"{text[:half]}\n[… see samples/ …]\n{text[-half:]}"
            for key, text in texts.items()
            if len(text) > _LONGEST_TEXT
        }
        return {"reward": sample["reward"], **texts, **cut}

    ordered = sorted(samples, key=lambda sample: -sample["reward"])
    return {"best": shortened(ordered[0]), "worst": shortened(ordered[-1])}


def write_report(folder: RunFolder) -> None:
    metrics, validation, steps = folder.lines(METRICS), folder.lines(VALIDATION), folder.lines(HIGHLIGHTS)

    def curve(key: str, lines: list[Line] = metrics, unit: float = 1) -> charts.Points:
        return [(line["step"], line[key] / unit) for line in lines if line.get(key) is not None]

    def named(lines: list[Line], prefix: str, having: str = "") -> dict[str, charts.Points]:
        keys = [key for key in (lines[-1] if lines else ()) if key.startswith(prefix) and having in key]
        return {key.removeprefix(prefix): curve(key, lines) for key in keys}

    def memory(place: str) -> dict[str, charts.Points]:
        curves = {phase: curve(f"memory/{phase}/{place}", unit=_GIB) for phase in PHASES}
        return {phase: points * any(value for _, value in points) for phase, points in curves.items()}

    figures = [
        charts.lines("Reward", {"training": curve("reward/mean"), "validation": curve("val/reward/mean", validation)}),
        charts.lines("Parts of the reward", named(metrics, "reward/parts/")),
        charts.lines("Validation", named(validation, "val/", "/pass@")),
        charts.lines("KL to the reference", {"": curve("kl")}),
        charts.lines("Entropy", {"": curve("entropy")}),
        charts.lines("Response length", {"": curve("length/mean")}),
        charts.lines("Gradient norm", {"": curve("grad_norm")}),
        charts.lines("Log-probability gap", {"": curve("logprob_gap")}),
        charts.lines("Peak host memory, GiB", memory("host")),
        charts.lines("Peak device memory, GiB", memory("device")),
        charts.stacked("Timeline of phases, seconds", {phase: curve(f"time/{phase}") for phase in PHASES}),
    ]
    title, shown = _text(folder.path.name), steps[::-1][:_MOST_STEPS_SHOWN]
    status = (
        f"Step {metrics[-1]['step']}, after {sum(each['time/step'] for each in metrics) / 60:.1f} min."
        if metrics
        else "No step yet."
    )
    earlier = "<p>Earlier steps are in samples/.</p>" * (len(steps) > len(shown))
    folder.write(
        "report.html",
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
        f"<p>{status}</p><main>{''.join(figures)}</main>"
        f"<h2>Best and worst completions</h2>{''.join(_step(each, each is shown[0]) for each in shown)}"
        f"{earlier}</html>\n",
    )


def _step(line: Line, opened: bool) -> str:
    rows = [
        f"<tr><td>{kind} {each['reward']:.3g}<td>{_text(each['prompt'])}<td>{_text(each['completion'])}"
        for kind, each in (("best", line["best"]), ("worst", line["worst"]))
    ]
    return (
        f"<details{' open' * opened}><summary>Step {line['step']:d}</summary>"
        f"<table><tr><th>Reward<th>Prompt<th>Completion{''.join(rows)}</table></details>"
    )


def _text(text: str) -> str:
    return escape(printable(text))
