"""The report and the terminal's lines, for episodes, for SFT and for a run folder of the first release."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from shardwise.journal.folder import HIGHLIGHTS, METRICS, VALIDATION, RunFolder
from shardwise.journal.progress import Display
from shardwise.journal.report import highlights, write_report

MARKUP = '</pre><b id="x">{{ 7 * 7 }}&amp;\x1b'
AS_TEXT = '</pre><b id="x">{{ 7 * 7 }}&amp;\\x1b'
SFT = {"step": 1, "loss": 2.5, "grad_norm": 1.0, "time/train": 0.5, "time/step": 0.5}


class Page(HTMLParser):
    def __init__(self, folder, **files):
        super().__init__()
        self.tags, self.texts = set(), []
        run = RunFolder(folder)
        for name, lines in zip((METRICS, VALIDATION, HIGHLIGHTS), ("metrics", "validation", "steps"), strict=True):
            if lines in files:
                run.write_lines(name, files[lines])
        write_report(run)
        run.lock.release()
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


def span(parent, turn, text, sampled=False):
    tokens = np.frombuffer(text.encode(), np.uint8)
    return {"parent": parent, "turn": turn, "tokens": tokens, "logprobs": np.zeros(len(tokens)) if sampled else None}


def decode(tokens):
    return tokens.tobytes().decode()


def episode(reward, words="ok", rounds=1):
    """Its second reply follows the first, and each later one forks from the prompt."""
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    answered = [
        {"role": "assistant", "content": None, "reasoning_content": words, "tool_calls": [call]},
        {"role": "tool", "name": words, "content": [{"type": "text", "text": "seen "}, {"type": "image"}]},
    ]
    spans = [span(None, 0, "prompt"), span(0, 0, "first", True), span(1, 1, "result"), span(2, 1, "second", True)]
    spans += [span(0, 2 + number, f"aside {words}", True) for number in range(rounds)]
    messages = [{"role": "user", "content": words}, *answered * rounds, {"role": words, "content": "2"}]
    return {"reward": reward, "stop_reason": "turns", "messages": messages, "spans": spans}


def test_an_episode_is_a_conversation_with_its_calls_and_forks_and_all_of_it_stays_text(tmp_path):
    samples = (episode(reward, MARKUP) for reward in (0.5, 1.0, 0.25))
    figures = {"reward/mean": 0.5, "turns/mean": 3, "forks/mean": 1, "tools/calls": 1, "tools/errors": 0}
    line = {"step": 1, **figures, "ended/eos": 0.25, "ended/turns": 0.75, "ended/stop": 0, f"reward/parts/{MARKUP}": 1}
    page = Page(tmp_path, metrics=[line], steps=[{"step": 1, **highlights(samples, decode)}])
    expected = {
        *("best 1", "worst 0.25", "turns: 3", "forks: 1", "ended by: turns", 'add({"a": 1})', "seen [image]"),
        *(AS_TEXT, f"tool ({AS_TEXT})", f"aside {AS_TEXT}", f"■ {AS_TEXT}"),
        *("Branch 1, from the start", "Branch 2, forked after the input of turn 0", "reply of turn 1, 6 tokens"),
        *("Turns an episode", "Forks an episode", "■ calls", "■ errors", "How episodes ended", "■ eos", "■ turns"),
    }
    assert expected - set(page.texts) == set()
    assert "b" not in page.tags
    assert {"■ stop", "Loss"}.isdisjoint(page.texts)


def test_a_huge_episode_leaves_a_small_excerpt_that_says_what_it_lacks(tmp_path):
    line = {"step": 1, **highlights([episode(1.0, "x" * 100_000, rounds=50)], decode)}
    assert len(json.dumps(line["best"])) < 20_000
    texts = Page(tmp_path, steps=[line]).texts
    assert {"[78 more messages are in samples/]", "forks: 50", "The other branches are in samples/."} <= set(texts)


def test_an_sft_run_shows_its_loss(tmp_path):
    texts = Page(tmp_path, metrics=[SFT], validation=[{"step": 0, "val/loss": 3.0}]).texts
    assert {"Loss", "■ training", "■ validation", "2.6", "3"} <= set(texts)
    assert {"Reward", "Best and worst samples", "Turns an episode"}.isdisjoint(texts)


def test_a_folder_of_the_first_release_is_shown(tmp_path):
    folder = shutil.copytree(Path(__file__).parent.parent / "released/project/run", tmp_path / "run")
    assert {"Reward", "best 0.8", "<bos>u:say hello.\na:", "idt8iqz"} <= set(Page(folder).texts)


@pytest.mark.parametrize(
    ("figures", "shown"),
    [
        ({}, "loss 2.5000"),
        ({"reward/mean": 0.5, "length/mean": 4, "turns/mean": 1.0}, "reward 0.500  length 4.0"),
        ({"reward/mean": 0.5, "length/mean": 4, "turns/mean": 2.5}, "reward 0.500  length 4.0  turns 2.5"),
    ],
)
def test_the_terminals_line_has_what_the_run_has(capsys, figures, shown):
    Display(10).step(SFT | figures)
    assert capsys.readouterr().err == f"step  1/10  {shown}  grad norm 1  0.5 s (train 0.50)\n"
