"""Imported once by the process that the tests' processes fork from."""

import hypothesis  # noqa: F401
import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
