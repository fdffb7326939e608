import gzip

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError
from shardwise.data.batching import cut_micro_batches
from shardwise.data.examples import Example, read_examples
from shardwise.data.prompts import Renderer, take
from shardwise.data.rollout import Rollout, Sample, sample_seed
from shardwise.data.settings import DataSettings
from tests.support import models

CLEAN = '{"prompt": "caf\u00e9?", "answer": 1.50}\n{"prompt": [{"role": "user", "content": "b"}], "answer": "007"}\n'
EXPECTED = [("caf\u00e9?", "1.50"), ([{"role": "user", "content": "b"}], "007")]


def read(tmp_path, content, **settings):
    (tmp_path / "p.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [each[1:3] for each in read_examples(tmp_path / "p.jsonl", DataSettings("p", **settings))]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        CLEAN.replace("\n", "\r\n\r\n"),
        gzip.compress(CLEAN.encode(), mtime=0),
        "[" + CLEAN.replace("\n", ",\n", 1) + "]",
        CLEAN.replace("prompt", "Question").replace("answer", "ANSWER").replace("user", " User"),
    ],
    ids=range(9),
)
def test_files_as_people_save_them(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


def test_parquet(tmp_path):
    messages = [{"role": "user", "content": "b"}]
    pyarrow.parquet.write_table(pyarrow.table({"chat": [messages], "answer": [7]}), tmp_path / "t.parquet")
    content = (tmp_path / "t.parquet").read_bytes()
    assert read(tmp_path, content, prompt_column="chat") == [(messages, "7")]
    with pytest.raises(InputError, match="not a whole parquet file"):
        read(tmp_path, content[:-20])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + '\n{"prompt": "cut\n{"prompt": "x"}', "line 4: not valid JSON"),
        (CLEAN + '{"answer": "1"}', "line 3: the column 'prompt' is missing"),
        (CLEAN + '{"prompt": 5}', "line 3: 'prompt' must be a string"),
        (CLEAN + '"text"', "line 3: a row must be an object"),
        ('{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' is there twice"),
        ('{"text": "a"}', "no column 'prompt', only text; set data.prompt_column"),
        ('{"question": "a", "problem": "b"}', "any of question, problem could be the prompt"),
        (CLEAN.encode() + b'{"prompt": "\xff"}', "line 3: not valid utf-8"),
        ("\n", "has no rows"),
        ("[" * 100_000, "line 1"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_named(tmp_path, content, message):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, content)
    assert message in str(refusal.value)


@pytest.mark.parametrize(("template", "prompt"), [("model", "hi"), ("raw", "hi"), ("raw", "<bos>hi")])
def test_there_is_one_bos(template, prompt):
    (tokens,) = Renderer(models.tokenizer(), DataSettings("p", template=template)).tokens(
        [Example("", prompt, None, {})]
    )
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


@given(st.lists(st.integers(1, 30), max_size=30), st.integers(1, 4), st.integers(30, 90))
def test_micro_batches_fit_are_balanced_and_lose_nothing(lengths, ranks, budget):
    samples = [Sample(Rollout((0,) * n, (), (), (), "eos", None, 0), index) for index, n in enumerate(lengths)]
    by_rank = cut_micro_batches(samples, ranks, budget)
    batches = [batch for batches in by_rank for batch in batches]
    assert sorted(sample.advantage for batch in batches for sample in batch) == list(range(len(lengths)))
    assert all(len(batch) * len(sample.rollout) <= budget for batch in batches for sample in batch)
    assert len({len(batches) for batches in by_rank}) == 1
    loads = [sum(len(sample.rollout) for batch in batches for sample in batch) for batches in by_rank]
    assert max(loads) - min(loads) <= max(lengths, default=0)
