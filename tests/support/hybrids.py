"""For tests of the families with windows, sinks, caps, recurrent layers or latent attention."""

from contextlib import contextmanager
from unittest import mock

from shardwise.rl.model import attention_tiles, delta_rule, recurrence

HYBRIDS = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "gemma2", "gemma3_text", "mistral"),
    *("glm4_moe", "deepseek_v3"),
]


@contextmanager
def in_small_pieces():
    """With chunks and tiles of a few tokens, so that short samples have many."""
    with (
        mock.patch.object(delta_rule, "CHUNK", 4),
        mock.patch.object(recurrence, "CHUNK", 4),
        mock.patch.object(attention_tiles, "_TILE_ON_A_HOST", (5, 7)),
    ):
        yield
