"""The keys of mixtures: lists of rewards, judges and sources."""

import pytest

from shardwise import InputError
from shardwise.config import parsing, schema
from shardwise.config.sources import sources_of

YAML = """
model.path: org/model
reward: [contains, f.py:one]
scoring: {weights: [1, 0.5], kwargs: {k: 1}, timeout: 5}
agent: {tools: f.py:tool}
sources:
  plain:
    data: {train: "*.jsonl"}
  2024:
    weight: 3
    data.train: a.jsonl
    reward: [model:rm]
    agent.rollout: f.py:play
"""
JUDGE = "reward=judge,f.py:one judge.model=m"


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for name in ("a.jsonl", "b.jsonl", "f.py"):
        (tmp_path / name).touch()
    (tmp_path / "rm").mkdir()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(YAML)
    return lambda *arguments: parsing.parse([str(tmp_path / "c.yaml"), *arguments])


def test_a_source_is_the_config_with_its_own_keys_and_a_saved_config_reads_back(parse, tmp_path):
    config = parse("run.dir=out", "sources.plain.scoring.kwargs.k=2", "sources.2024.weight=1e-1")
    _, plain, other = sources_of(config).values()
    assert plain.config.data.train == [str(tmp_path / "a.jsonl"), str(tmp_path / "b.jsonl")]
    assert (plain.weight, plain.config.rewards) == (1, ["contains", f"{tmp_path}/f.py:one"])
    assert (plain.config.scoring.weights, plain.config.scoring.kwargs) == ([1, 0.5], {"k": 2})
    assert (other.name, other.weight, other.config.reward) == ("2024", 0.1, f"model:{tmp_path}/rm")
    assert (other.config.scoring.weights, other.config.scoring.kwargs, other.config.scoring.timeout) == ([], {}, 5)
    assert (list(plain.config.agent.named), list(other.config.agent.named)) == (["agent.tools"], ["agent.rollout"])
    (tmp_path / "saved.yaml").write_text(schema.as_yaml(schema.flatten(config)))
    assert parsing.parse([str(tmp_path / "saved.yaml")]) == config


def test_the_command_line_lists_rewards_and_removes_sources(parse, tmp_path):
    config = parse(f"reward=last_number,{tmp_path}/f.py:two", "scoring.weights=0,-.5", "sources.2024=null")
    assert (config.rewards[0], config.scoring.weights, list(config.sources)) == ("last_number", [0, -0.5], ["plain"])
    assert parse("sources=null", f"data.train={tmp_path}/a.jsonl").sources == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sources.plain.train=x", r"unknown key sources.plain.train; did you mean sources.plain.data.train\?"),
        ("sources.plain.optim.lr=1", "optim.lr is the same for all sources"),
        ("sources.plain.weight=0", "sources.plain.weight must be a number above 0, not '0'"),
        ("sources.plain.weight=-1", "must be a number above 0"),
        ("sources.plain.weight=nan", "must be a number above 0"),
        ("sources.plian.weight=2", "sources.plian has neither data.train nor data.val"),
        ("sources.plian=null", "there is no sources.plian"),
        ("sources=[a,b]", "sources is a mapping from each source's name"),
        ("sources.a*b.data.train=x", "a name has only"),
        ("sources.plain.data.val=gone.jsonl", "sources.plain: data.val: there is no file gone.jsonl"),
        ("sources.plain.reward=contians", "sources.plain: reward: .*did you mean contains"),
        ("sources.plain.reward=model:/no/such", "there is no folder /no/such"),
        ("sources.plain.reward=judge", "sources.plain: reward=judge needs judge.url and judge.model"),
        ("sources.2024.agent.environment=f.py:Game", "sources.2024: .* exclude each other"),
        ("data.train=x", "data.train and sources exclude each other"),
        ("data.drop_last=true", "cannot be combined with sources"),
        ("scoring.weights=1,nan", "scoring.weights must be a list of numbers"),
        ("scoring.weights=1,2,3", "has 3 numbers, and reward names 2"),
        ("reward=contains,contains", "names contains twice"),
        ('reward=[{"contains":2}]', "their weights go in scoring.weights"),
        ("reward=null", "reward must be"),
        ("judge.url=localhost:8000", "judge.url must be an address"),
        ("judge.url=http://me:SECRET@127.0.0.1/v1", "cannot hold a key"),
        ("judge.url=http://127.0.0.1/v1?api-key=SECRET", "cannot hold a key"),
        ("judge.key_variable=sk-SECRET", "the name of an environment variable"),
        ("judge.options.stream=true", "cannot set stream"),
        (f"{JUDGE} judge.url=http://127.0.0.1/v1 judge.key_variable=SECRET", "variable that is not set"),
        (f"{JUDGE} judge.url=http://127.0.0.1/v1 judge.prompt=gone", "judge.prompt: there is no file gone"),
    ],
)
def test_a_bad_key_is_named(parse, arguments, message):
    with pytest.raises(InputError, match=message) as raised:
        parse(*arguments.split(" "))
    assert "SECRET" not in str(raised.value)
