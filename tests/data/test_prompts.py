from unittest import mock

import pytest

from shardwise import InputError
from shardwise.rl.data.examples import Example
from shardwise.rl.data.lengths import Limit, fit
from shardwise.rl.data.order import Epochs
from shardwise.rl.data.prompts import Renderer
from shardwise.rl.data.settings import DataSettings
from shardwise.rl.records.requests import sample_seed
from tests.support import models


@pytest.mark.parametrize(("template", "prompt"), [("model", "hi"), ("raw", "hi"), ("raw", "<bos>hi")])
def test_there_is_one_bos(template, prompt):
    renderer = Renderer(models.tokenizer(), DataSettings("p", template=template))
    ((_, tokens, _),) = renderer.render([Example("", prompt, None, {})])
    assert tokens[0] == 0
    assert tokens.count(0) == 1


def test_a_base_model_gets_its_prompts_raw(caplog):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = None
    with caplog.at_level("INFO"):
        assert Renderer(tokenizer, DataSettings("p")).text(Example("", "hi", None, {})) == "hi"
    assert "no chat template" in caplog.text
    with pytest.raises(InputError, match="need a chat template"):
        Renderer(tokenizer, DataSettings("p", system="be brief"))


def test_a_template_of_the_users_own(tmp_path):
    template, example = tmp_path / "t.jinja", Example("row 1", "{{ 7 * 7 }}", None, {})
    template.write_text("{{ tone }} q:{{ messages[-1].content }}")
    settings = DataSettings("p", template=str(template), template_options={"tone": "calm"})
    assert Renderer(models.tokenizer(), settings).text(example) == "calm q:{{ 7 * 7 }}"
    with pytest.raises(InputError, match="leaves out the role 'human'"):
        Renderer(models.tokenizer(), settings).text(
            example._replace(prompt=[{"role": "human", "content": each} for each in "xy"])
        )
    template.write_text("{% if %}")
    with pytest.raises(InputError, match="row 1: the chat template"):
        Renderer(models.tokenizer(), settings).text(example)


def take(examples, first, count, seed):
    return [examples[Epochs(len(examples), seed).index_at(position)] for position in range(first, first + count)]


def test_every_epoch_has_every_example_wherever_a_run_stops():
    examples = list(range(6))
    stream = take(examples, 0, 18, seed=3)
    assert [sorted(stream[start : start + 6]) for start in (0, 6, 12)] == [examples] * 3
    assert stream[:6] != stream[6:12]
    assert take(examples, 6, 4, seed=3) == stream[6:10]
    assert take(examples, 4, 4, seed=None) == [4, 5, 0, 1]


def test_seeds_do_not_collide():
    seeds = {
        sample_seed(run, step, slot, place)
        for run in range(12)
        for step in (None, *range(11))
        for slot in range(12)
        for place in range(12)
    }
    assert len(seeds) == 12**4


def fitted(overlong, *prompts):
    renderer = Renderer(models.tokenizer(), DataSettings("p", template="raw", overlong=overlong))
    examples = [Example(f"row {at}", prompt, None, {}) for at, prompt in enumerate(prompts)]
    kept, longest, count = fit(examples, renderer, Limit(5, "the test"), overlong)
    return [renderer.truncated(each, 5).text for each in renderer.render(kept)], longest, count


@pytest.mark.parametrize(
    ("overlong", "kept"),
    [("drop", []), ("truncate_left", ["defgh"]), ("truncate_right", ["<bos>abcd"]), ("truncate_middle", ["<bos>afgh"])],
)
def test_overlong_prompts_are_counted(caplog, overlong, kept):
    assert fitted(overlong, "abcd", "abcdefgh") == (["abcd", *kept], 5, 1)
    assert "1 of 2 prompts are longer than 5 tokens" in caplog.text


def test_an_overlong_prompt_far_into_a_file_is_refused():
    with pytest.raises(InputError, match="row 3000: a prompt of 6 tokens is longer than the 5 tokens that the test"):
        fitted("refuse", *["ab"] * 3000, "abcde")


def test_short_prompts_of_a_large_file_are_not_tokenised():
    renderer = Renderer(models.tokenizer(), DataSettings("p"))
    with mock.patch.object(renderer, "render", wraps=renderer.render) as rendered:
        fit([Example("", f"{at}+1", None, {}) for at in range(5_000)], renderer, Limit(100, ""), "refuse")
    assert sum(len(call.args[0]) for call in rendered.call_args_list) < 1100
