import bz2
import gzip
import io
import json
import lzma
import resource
import zipfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardwise import InputError
from shardwise.base.text import read_text
from shardwise.rl.data import images
from shardwise.rl.data.examples import read_examples
from shardwise.rl.data.settings import DataSettings
from tests.support.processes import Process

JSON = '{"prompt": "caf\u00e9?", "answer": 1.50}\n{"prompt": [{"role": "user", "content": "b"}], "answer": "007"}\n'
FROM_JSON = [("caf\u00e9?", "1.50"), ([{"role": "user", "content": "b"}], "007")]
CSV = 'prompt,answer\ncaf\u00e9?,1.50\n"a ""b""\nc",007\nhalf,1/2\n'
FROM_CSV = [("caf\u00e9?", "1.50"), ('a "b"\nc', "007"), ("half", "1/2")]


def examples_of(*sources, **settings):
    return read_examples(list(map(str, sources)), DataSettings(["p"], **settings)).examples


def read(tmp_path, content, **settings):
    (tmp_path / "p.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [each[1:3] for each in examples_of(tmp_path / "p.json", **settings)]


def forms_of(text):
    yield text
    yield from (text.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252"))
    yield text.replace("\n", "\r\n")
    yield f"```text\n{text}\n```\n"
    yield gzip.compress(text.encode(), mtime=0)
    yield text.replace("prompt", "Question").replace("answer", "ANSWER").replace("user", " User")


@pytest.mark.parametrize(
    "content",
    [*forms_of(JSON), JSON.replace("\n", "\n\n"), "[" + JSON.replace("\n", ",\n", 1) + "]", f"# sums\n{JSON}// end"],
    ids=range(12),
)
def test_json_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == FROM_JSON


@pytest.mark.parametrize(
    "content",
    [
        *forms_of(CSV),
        *(CSV.replace(",", delimiter) for delimiter in ";\t"),
        "My prompts,\n,\n" + CSV + ",\n\n",
        "sep=;\n" + CSV.replace(",", ";"),
    ],
    ids=range(13),
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    assert read(tmp_path, content) == FROM_CSV


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), st.sampled_from(["", "BMI,", "prompt\n"])
)
def test_any_unicode_text_decodes_exactly_and_in_silence(tmp_path, caplog, text, opening):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        (tmp_path / "text").write_bytes((opening + text).encode(encoding))
        assert read_text(tmp_path / "text", 1 << 20) == opening + text
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "words", ["caf\u00e9", "\u20ac5", "\u201cGr\u00f6\u00dfe\u201d \u2013 \u0153uf", "3 \u00d7 \u00bd"]
)
def test_an_encoding_that_must_be_guessed_is_named_wherever_it_first_shows(tmp_path, caplog, encoding, words):
    for rows in (0, 40_000):
        text = "prompt\n" + "What is 1 + 1?\n" * rows + words
        (tmp_path / "text").write_bytes(text.encode(encoding))
        caplog.clear()
        assert read_text(tmp_path / "text", 1 << 22) == text
        assert f"is read as {encoding}" in caplog.text


def test_the_run_says_which_columns_it_took(tmp_path, caplog):
    with caplog.at_level("INFO"):
        assert read(tmp_path, "Problem,Solution\na,b\n") == [("a", "b")]
    assert "the prompt is taken from the column 'Problem'" in caplog.text
    assert "the answer is taken from the column 'Solution'" in caplog.text


def test_parquet(tmp_path):
    messages = [{"role": "user", "content": "b"}]
    pyarrow.parquet.write_table(pyarrow.table({"chat": [messages], "answer": [7]}), tmp_path / "t.parquet")
    content = (tmp_path / "t.parquet").read_bytes()
    assert read(tmp_path, content, prompt_column="chat") == [(messages, "7")]
    with pytest.raises(InputError, match="not a whole parquet file"):
        read(tmp_path, content[:-20])


def test_several_files_are_read_in_order_and_name_their_source(tmp_path):
    (tmp_path / "one.csv").write_text("question\na\n")
    (tmp_path / "two.jsonl").write_text('{"prompt": "b"}\n{"prompt": "c", "data_source": "mine"}')
    examples = examples_of(tmp_path / "one.csv", tmp_path / "two.jsonl")
    assert [(each.prompt, each.source) for each in examples] == [("a", "one"), ("b", "two"), ("c", "mine")]


def test_hugging_face_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    splits = {name: datasets.Dataset.from_dict({"question": [name], "answer": ["007"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / "repository" / f"{name}.parquet")
    for folder in ("saved", "repository"):
        assert [each[1:3] for each in examples_of(f"hf:{tmp_path / folder}:test")] == [("test", "007")]
        with pytest.raises(InputError, match="has the splits train, test"):
            examples_of(tmp_path / folder)


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("xl/workbook.xml"), "<workbook/>")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSON + '\n{"prompt": "cut\n{"prompt": "x"}', "line 4: not valid JSON"),
        (JSON + '{"answer": "1"}', "line 3: the column 'prompt' is missing"),
        (JSON + '{"prompt": 5}', "line 3: 'prompt' must be a string"),
        (JSON + '"text"', "line 3: a row must be an object"),
        ('{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' is there twice"),
        ('{"text": "a"}', "no column 'prompt', only text; set data.prompt_column"),
        ('{"question": "a", "problem": "b"}', "any of question, problem could be the prompt"),
        (JSON.encode() + b'{"prompt": "\xff"}', "line 3: not valid utf-8"),
        ("\n", "has no rows"),
        ("[" + JSON, "is cut short"),
        (CSV + "one, two,3\n", "line 6: 3 cells, but the header has 2"),
        (CSV + '"open,3\nx,4\n', "line 6"),
        ("prompt,prompt\na,b\n", "two columns are called 'prompt'"),
        (workbook(), "spreadsheetml.sheet, and not text; save a sheet as CSV"),
        (lzma.compress(JSON.encode()), "is application/x-xz, and not text"),
        (bz2.compress(str(list(range(999))).encode()), "bzip2, and not text"),
        (JSON.encode("utf-16")[:-1], "not valid utf-16"),
    ],
    ids=range(17),
)
def test_a_bad_row_is_named(tmp_path, content, message):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, content)
    assert message in str(refusal.value)


def huge_image():
    Image.new("1", (10_000, 10_000)).save(file := io.BytesIO(), "png")
    return file.getvalue()


BEYOND_A_LIMIT = {
    "nested deeper than the limit": lambda: b'{"prompt": "a", "x": ' + b"[" * 200 + b"]" * 200 + b"}",
    "line 1: the row is nested deeper": lambda: b'{"prompt": ' + b"[" * 100_000,
    "line 1: the row is larger than the limit": lambda: json.dumps({"prompt": "x" * (65 << 20)}).encode(),
    "line 2: the row is larger than the limit": lambda: b"prompt\n" + b"x" * (65 << 20),
    "unpacks to over 500 times its size": lambda: gzip.compress(b" " * (32 << 20), 6) * 256,
}


def under_a_memory_cap(function, *arguments, room=1 << 30):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()  # noqa: PTH123, SIM115
    resource.setrlimit(resource.RLIMIT_AS, (used + room,) * 2)
    return function(*arguments)


@pytest.mark.parametrize("message", BEYOND_A_LIMIT)
def test_past_a_limit_a_file_is_refused_in_little_memory(tmp_path, message):
    (tmp_path / "p").write_bytes(BEYOND_A_LIMIT[message]())
    with Process() as process, pytest.raises(InputError, match=message):
        process.call(under_a_memory_cap, examples_of, tmp_path / "p")


def test_an_image_is_checked_without_being_decoded():
    with pytest.raises(InputError, match="row 1: the image has more than the limit of 80,000,000 pixels"):
        images.check(huge_image(), "row 1")
    with pytest.raises(InputError, match="not a whole image file"):
        images.check(b"text", "row 1")
    with pytest.raises(InputError, match="an image is a file's path"):
        images.locate("http://127.0.0.1/a.png", None, "row 1")
