"""`python -m tests.test_docs` writes the references of the config and the API again."""

import re

import pytest

from shardwise.config import schema
from tests.support import api_reference
from tests.support.manual import PAGES, ROOT, anchors

CONFIG_OPENING = """# Config reference

Every key of a run. Set one on the command line, as in `optim.lr=1e-5`, or in a YAML file, as in `optim: {lr: 1e-5}`.
[Train on your own task](training.md) says how values are read.
"""


def config_reference():
    rows = [
        f"| `{key.name}` | {key.expects} | `{key.shown_default}` | {key.description} |"
        for key in schema.keys().values()
    ]
    return "\n".join([CONFIG_OPENING, "| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows, ""])


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == config_reference()


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == api_reference.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text, keys = page.read_text(), list(schema.keys())
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
    for file, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", text):
        assert anchor in anchors(page.parent / file if file else page), (file, anchor)
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = re.findall(rf"`((?:{sections})\.(?!md|py|json|csv|safetensors)[a-z_.]+)[`=]", text)
    assert [name for name in named if name not in keys] == []


if __name__ == "__main__":
    (ROOT / "docs" / "config.md").write_text(config_reference())
    (ROOT / "docs" / "api.md").write_text(api_reference.page())
