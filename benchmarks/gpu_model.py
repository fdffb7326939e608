"""The model of `gpu.py`: random weights, and a tokenizer with as many words as Qwen2.5's has tokens."""

import string
from pathlib import Path

import torch
import transformers
from base import print_machine

from shardwise.weights import device

QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
TINY = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
SPARE_ROWS = 271  # of the embedding, beyond the tokenizer's ids
SPECIAL = ["<pad>", "<eos>", "<unk>"]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def write(folder: Path, rehearse: bool) -> None:
    on, sizes = device.select(0), TINY if rehearse else QWEN_1_5B
    print_machine()
    print("No accelerator: this is a rehearsal, and its figures mean nothing." if rehearse else device.name_of(on))
    config = transformers.Qwen2Config(**sizes, tie_word_embeddings=True, pad_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    with on:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)

    # With no merges, each letter of a prompt is one token. The other words are only ever sampled.
    words = [*SPECIAL, *string.ascii_lowercase]
    words += [f"w{number}" for number in range(sizes["vocab_size"] - SPARE_ROWS - len(words))]
    special = dict(zip(("pad_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template=TEMPLATE, **special).save_pretrained(folder)
