from pathlib import Path

import pytest

from shardwise import InputError
from shardwise.config import parsing
from shardwise.errors import refuse_url

KEYS = "run.dir trainer.offload.dir data.train data.val data.template generator.python reward algorithm.loss"


@pytest.mark.parametrize("key", KEYS.split())
def test_a_url_in_a_config_is_refused_by_its_key(key):
    with pytest.raises(InputError, match=f"{key}: s3://b/x is a URL"):
        parsing.read_arguments([f"{key}=s3://b/x"])


@pytest.mark.parametrize("config", ["gs://b/run.yaml", {"run.dir": Path("s3://b/x")}])
def test_a_url_from_python_is_refused(config):
    with pytest.raises(InputError, match="is a URL"):
        parsing.parse_given(config, None)


@pytest.mark.parametrize("url", ["file:///tmp/x", "hf://a/b", "simplecache::s3://b/x", Path("s3://b/x")])
def test_every_kind_of_url_is_refused(url):
    with pytest.raises(InputError, match=r"path: .* is a URL"):
        refuse_url(url, "path")


def test_a_path_with_a_colon_is_no_url():
    given = parsing.read_arguments(["run.dir=/runs/12:30/a", "data.train=hf:/data/saved:train"])
    assert given == {"run.dir": "/runs/12:30/a", "data.train": ["hf:/data/saved:train"]}
