"""Check 1 against real vLLM: after real updates, a synced engine equals one started from the same weights."""

import logging
import os

import pytest
import torch

from shardwise import Publisher
from shardwise.data.rollout import Request, Sampling
from shardwise.generator.settings import GeneratorSettings, GeneratorSetup
from shardwise.generator.worker import GeneratorWorker
from shardwise.model.settings import LoraSettings, ModelSettings
from tests.support import models
from tests.support.processes import Process, free_address, kept

SAMPLING = Sampling(0.7, 6, 46, (1, 2), ())
LONG = tuple(4 + at * 7 % 41 for at in range(300))  # over two blocks of the prefix cache
REQUESTS = [Request(LONG, (1, 2)), Request((*LONG[:270], 5, 6), (3,)), Request((0, 9), (4,))]
IN_CI = [("llama", 2), ("qwen3_moe", 1), ("bloom", 1)]
PAIRS = [(name, tp) for name in ("llama", "qwen2", "qwen3", "gemma", "qwen3_moe", "mixtral") for tp in (1, 2)]
PAIRS += [("gpt_neox", 1)]  # vLLM runs it through transformers
SIZES = {"intermediate_size": 128, "moe_intermediate_size": 64, "vocab_size": 90}


def start_engine(folder, tp, from_files):
    import multiprocessing

    multiprocessing.current_process().daemon = False
    os.environ["OMP_NUM_THREADS"] = "1"
    kept.notices = []
    logging.getLogger("shardwise").addHandler(handler := logging.Handler())
    handler.emit = lambda record: kept.notices.append(record.getMessage())
    model, settings = ModelSettings(str(folder)), GeneratorSettings("vllm", tp=tp)
    kept.worker = GeneratorWorker(
        GeneratorSetup(model, settings, LoraSettings(), "engine", list(range(tp)), 1 << 20, 400, from_files=from_files)
    )
    return kept.notices


def generate(version, address=None):
    pulled = kept.worker.pull(address, version, 30).bytes if address else 0
    return pulled, [each for _, group in sorted(kept.worker.generate(REQUESTS, SAMPLING, version)) for each in group]


def start_trainer(architecture, address):
    kept.model = models.build(architecture, **SIZES)
    kept.optimizer = torch.optim.AdamW(kept.model.parameters(), lr=0.01)
    kept.publisher = Publisher(kept.model, address)


def update(version, folder):
    kept.model(torch.tensor([LONG]), labels=torch.tensor([LONG]).flip(1)).loss.backward()
    kept.optimizer.step()
    kept.publisher.push(version)
    kept.model.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)


def logprobs_by_transformers(rollouts):
    found = []
    for each in rollouts:
        logits = kept.model(torch.tensor([each.prompt + each.response])).logits[0, len(each.prompt) - 1 : -1, :46]
        found += (logits / 0.7).log_softmax(-1)[range(len(each.response)), each.response].tolist()
    return found


@pytest.mark.parametrize(
    ("architecture", "tp"),
    [*IN_CI, *(pytest.param(*pair, marks=pytest.mark.all_pairs) for pair in PAIRS if pair not in IN_CI)],
)
def test_a_synced_engine_equals_a_fresh_one(tiny, tmp_path, host, architecture, tp):
    address, folder = free_address(), tiny(architecture, **SIZES)
    with Process(host) as trainer:
        trainer.call(start_trainer, architecture, address)
        with Process(host) as engine:
            notices = engine.call(start_engine, folder, tp, False)
            for version in (1, 2, 3):
                trainer.call(update, version, tmp_path)
                pulled, synced = engine.call(generate, version, address)
        expected = trainer.call(logprobs_by_transformers, synced)
    with Process(host) as engine:
        engine.call(start_engine, tmp_path, tp, True)
        _, fresh = engine.call(generate, 0)
    assert [(each.response, each.logprobs) for each in synced] == [(each.response, each.logprobs) for each in fresh]
    assert [logprob for each in synced for logprob in each.logprobs] == pytest.approx(expected, abs=5e-4)
    assert any("go through vLLM's load_weights, in buckets" in each for each in notices) == (architecture == "bloom")
    # Each rank takes its own boxes, and only the norms, the routers and the one KV head are on both.
    shared = ("norm", "k_proj", "v_proj", "mlp.gate.")
    sizes = {name: each.nbytes for name, each in models.build(architecture, **SIZES).named_parameters()}
    assert pulled == sum(nbytes * (tp if any(part in name for part in shared) else 1) for name, nbytes in sizes.items())
