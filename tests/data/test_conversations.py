"""Rows render as plain transformers renders them, from every file format, under real models' templates."""

import csv
import json
from importlib.util import find_spec
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from shardwise import InputError
from shardwise.rl.data.examples import Example, read_examples
from shardwise.rl.data.lengths import Limit, fit
from shardwise.rl.data.prompts import Renderer
from shardwise.rl.data.settings import DataSettings
from tests.support import models

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def call(name, **arguments):
    return {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}


def user(content):
    return {"role": "user", "content": content}


def text(words):
    return {"type": "text", "text": words}


def calling(one):
    answer = {"role": "tool", "name": one["function"]["name"], "tool_call_id": one["id"], "content": "5"}
    return [user("go"), {"role": "assistant", "content": None, "tool_calls": [one]}, answer]


ADD = tool("add", a={"type": "number", "description": "One."})
FIND = tool("find", city={"type": "string", "description": "Where.", "default": None})
ROWS = [
    {"prompt": [user("plain")]},
    {"prompt": [{"role": "system", "content": "be brief"}, user("2 + 3?")], "tools": [ADD, FIND]},
    {"prompt": calling(call("add", a=2)), "tools": [ADD]},
    {"prompt": calling(call("add", a=2.5)), "tools": [ADD]},
    {"prompt": calling(call("find", city="Bern")), "tools": [FIND]},
    {"prompt": [user("a"), {"role": "assistant", "content": "b", "reasoning_content": "hm"}, user("c")]},
    {"prompt": [user("when?")], "documents": [{"title": "Log", "text": "At noon."}]},
    {"prompt": [user("quick")], "chat_template_kwargs": {"enable_thinking": False}},
]


def as_json(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def as_parquet(rows, path):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path)


def as_csv(rows, path, spell=json.dumps):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({name: spell(value) for name, value in row.items()} for row in rows)


def as_csv_by_pandas(rows, path):
    as_csv(rows, path, repr)


def as_dataset_of_json(rows, path):
    names = list(dict.fromkeys(name for row in rows for name in row))
    features = datasets.Features({name: datasets.Json() for name in names})
    datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}, features).save_to_disk(path)


def examples_of(tmp_path, rows, write=as_json, **settings):
    write(rows, tmp_path / "rows")
    return read_examples([str(tmp_path / "rows")], DataSettings(["p"], **settings)).examples


def tokenizer_with(template):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text() if template.isidentifier() else template
    return tokenizer


def by_transformers(tokenizer, row, **options):
    variables = {name: row[name] for name in ("tools", "documents") if name in row}
    options = {"add_generation_prompt": True, **variables, **row.get("chat_template_kwargs", {}), **options}
    return tokenizer.apply_chat_template(row["prompt"], tokenize=False, **options)


def rendered(tokenizer, examples, processor=None, **settings):
    return list(map(Renderer(tokenizer, DataSettings(["p"], **settings), processor).text, examples))


@pytest.mark.parametrize("write", [as_json, as_parquet, as_csv, as_csv_by_pandas, as_dataset_of_json])
def test_every_format_gives_the_prompts_of_transformers(tmp_path, write):
    examples = examples_of(tmp_path, ROWS, write)
    everything = (
        "{{ messages | tojson(sort_keys=True) }}{{ tools | tojson }}{{ documents | tojson }}{{ enable_thinking }}"
    )
    for template in ("qwen2_5", "qwen3_6", "llama3_1", "glm4moe", "gptoss", everything):
        tokenizer = tokenizer_with(template)
        assert rendered(tokenizer, examples) == [by_transformers(tokenizer, row) for row in ROWS], template
    assert [each.for_reward()["prompt"] for each in examples] == [row["prompt"] for row in ROWS]


def test_a_row_with_tools_takes_the_template_of_that_name(tmp_path):
    tokenizer = models.tokenizer()
    tokenizer.chat_template = {"default": "d{{ messages[0].content }}", "tool_use": "{{ tools[0].function.name }}"}
    assert rendered(tokenizer, examples_of(tmp_path, ROWS[:2])) == ["dplain", "add"]


def test_a_rows_variables_override_the_configs_and_can_be_chosen(tmp_path):
    rows = [{"prompt": "a", "meta": {"tone": "calm"}, "tools": [ADD]}, {"prompt": "b"}]
    examples = examples_of(tmp_path, rows, template_columns=["meta.tone"])
    tokenizer = tokenizer_with("{{ tone }} {{ tools }} {{ messages[0].content }}")
    assert rendered(tokenizer, examples, template_options={"tone": "dry"}) == ["calm None a", "dry None b"]
    with pytest.raises(InputError, match="has no column 'mood'"):
        examples_of(tmp_path, rows, template_columns=["mood"])


@pytest.mark.parametrize("write", [as_json, as_csv, as_csv_by_pandas])
def test_a_switch_in_a_table_is_no_text(tmp_path, write):
    rows = [{"prompt": [user("a")], "enable_thinking": each} for each in (False, True)]
    examples = examples_of(tmp_path, rows, write, template_columns=["enable_thinking"])
    assert rendered(models.tokenizer(), examples) == ["<bos>u:a\na:", "<bos>u:a\na:think"]


def test_parts_stay_parts_where_the_template_takes_them(tmp_path):
    row = {"prompt": [user([text("one "), text(" two")])]}
    examples = examples_of(tmp_path, [row])
    gemma, qwen = tokenizer_with("gemma3"), tokenizer_with("qwen2_5")
    assert rendered(gemma, examples) == [by_transformers(gemma, row)]
    assert "onetwo" in rendered(gemma, examples)[0]  # it trims each part
    for only_text in (qwen, models.tokenizer()):  # one raises on parts, and the other would print the list
        assert rendered(only_text, examples) == [by_transformers(only_text, {"prompt": [user("one  two")]})]


def test_a_template_that_needs_a_content_gets_an_empty_one(tmp_path):
    tokenizer = tokenizer_with("{% for m in messages %}{{ '>' + m.content }}{{ m.tool_calls | length }}{% endfor %}")
    assert rendered(tokenizer, examples_of(tmp_path, ROWS[2:3])) == [">go0>1>50"]


def test_a_last_message_of_the_assistant_is_continued_or_noticed(tmp_path, caplog):
    rows = [{"prompt": [user("2 + 3?")]}, {"prompt": [user("2 + 3?"), {"role": "assistant", "content": "It is"}]}]
    tokenizer, examples = tokenizer_with("qwen2_5"), examples_of(tmp_path, rows)
    assert rendered(tokenizer, examples, template_options={"continue_final_message": True}) == [
        by_transformers(tokenizer, rows[0]),
        by_transformers(tokenizer, rows[1], add_generation_prompt=False, continue_final_message=True),
    ]
    assert not caplog.text
    assert rendered(tokenizer, examples * 2) == [by_transformers(tokenizer, row) for row in rows * 2]
    assert caplog.text.count("line 2, and perhaps later rows: the last message is the assistant's") == 1


def test_control_tokens_in_a_message_are_text_if_the_tokenizer_says_so(tmp_path):
    tokenizer, row = models.tokenizer(), {"prompt": [user("say <eos>")]}
    tokenizer.sanitize_control_tokens = True
    (prompt,) = Renderer(tokenizer, DataSettings(["p"])).render(examples_of(tmp_path, [row]))
    assert prompt.tokens == tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
    assert tokenizer.eos_token_id not in prompt.tokens


@pytest.mark.parametrize(
    ("template", "row", "notice"),
    [
        ("smollm2", ROWS[1], "leaves out the tools"),
        ("smollm2", ROWS[2], "leaves out the tool_calls"),
        ("qwen2_5", ROWS[6], "leaves out the documents"),
        ("{{ messages[-1].content }}", ROWS[1], "leaves out a message of the role 'system'"),
        ("qwen2_5", {"prompt": "a", "tools": ["saw"]}, "'tools' holds no lists of objects"),
        ("qwen2_5", {"prompt": "a", "system": "be brief"}, "does not see the column 'system'"),
    ],
)
def test_what_the_model_does_not_see_is_said(tmp_path, caplog, template, row, notice):
    rendered(tokenizer_with(template), examples_of(tmp_path, [row]))
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "x", "answer": "\ud83d"}, r"the answer has half of a surrogate pair"),
        ({"prompt": calling(call("find", city="\ud83d"))}, "the prompt has half of a surrogate pair"),
        ({"prompt": "x", "data_source": "\ud83d"}, "the source has half"),
        ({"prompt": "x", "tools": [tool("\ud83d")]}, "a variable for the template has half"),
        ({"prompt": "x", "tools": '[{"type": '}, "'tools' must be a list of objects"),
        ({"prompt": "x", "chat_template_kwargs": {"tokenize": True}}, "cannot set the template's tokenize"),
        ({"prompt": [user(None)]}, "'user' with no content"),
        ({"prompt": [user([{"type": "video", "video": "a.mp4"}])]}, "a part of the type 'video'"),
        ({"prompt": [user([{"type": "quote", "quote": "a"}])]}, "leaves out a part of the type 'quote'"),
        ({"prompt": [user([{"type": "image"}, text("a")])]}, "occurs 1 times, for 0 images"),
        ({"prompt": "[{'role': 'system', 'content': 'a'}\n {'role': 'user', 'content': 'b'}]"}, "not valid JSON"),
        ({"prompt": [{"role": "human", "content": "a"}]}, "leaves out the role 'human'"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        rendered(tokenizer_with("qwen3_vl"), examples_of(tmp_path, [{"prompt": "sound"}, row]))


@pytest.mark.parametrize(
    ("template", "last", "message"),
    [
        ("{{ 1 // messages[0].content.count('a') }}", Example("last", "b", None, {}), "the chat template"),
        ("{{ messages[0].content * 2 }}", Example("last", "a" * 60, None, {}), "a prompt of 120 tokens"),
        (
            "{{ tools | tojson(indent=8) }}",
            Example("last", "a", None, {}, variables={"tools": [{"a": {"b": {"c": 1}}}]}),
            "a prompt of",
        ),
    ],
)
def test_a_fault_far_into_a_file_is_found_at_the_start(template, last, message):
    renderer = Renderer(tokenizer_with(template), DataSettings(["p"]))
    with pytest.raises(InputError, match=f"last: {message}"):
        fit([*[Example("", "a", None, {})] * 1100, last], renderer, Limit(100, "the test"), "refuse")
