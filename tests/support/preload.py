"""Imported once by the process that the tests' processes fork from."""

import gc
import importlib.util

import chardet  # noqa: F401
import hypothesis  # noqa: F401
import numpy.ma  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import shardwise.cli.checking.trial
import shardwise.cli.main
import shardwise.run.driver  # noqa: F401
from tests.support import megatron

if importlib.util.find_spec("megatron"):  # vLLM's environment has none
    megatron.import_quietly()

gc.freeze()  # or every fork's collector would walk all of this, and so copy its pages
