"""`python -m tests.test_docs` writes the config reference again."""

import re
from pathlib import Path

import pytest

from shardwise.run import schema

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def config_reference():
    rows = [
        f"| `{key.name}` | {key.expects} | `{key.shown_default}` | {key.description} |"
        for key in schema.keys().values()
    ]
    return "\n".join(["# Config reference", "", "| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows, ""])


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == config_reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text, keys = page.read_text(), list(schema.keys())
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (page.parent / link).exists()] == []
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = re.findall(rf"`((?:{sections})\.(?!md|py|json)[a-z_.]+)[`=]", text)
    assert [name for name in named if name not in keys] == []


if __name__ == "__main__":
    (ROOT / "docs" / "config.md").write_text(config_reference())
