"""A trainer and a vLLM engine, each in a process of its own."""

import logging
import os
import sys
from typing import NamedTuple

import torch

from shardwise import Publisher
from shardwise.rl.generator.settings import GeneratorSettings, GeneratorSetup, WeightFiles
from shardwise.rl.generator.worker import GeneratorWorker
from shardwise.rl.model.settings import LoraSettings, ModelSettings
from shardwise.rl.records.requests import Sampling
from tests.support import models
from tests.support.processes import Process, free_address, kept
from tests.support.replies import Prompted, from_worker

SAMPLING = Sampling(0.7, 6, 46, (1, 2), ())
LONG = tuple(4 + at * 7 % 41 for at in range(300))  # over two blocks of the prefix cache
REQUESTS = [Prompted(LONG, (1, 2)), Prompted((*LONG[:270], 5, 6), (3,)), Prompted((0, 9), (4,))]
SIZES = {"intermediate_size": 128, "moe_intermediate_size": 64, "vocab_size": 90}
BUDGET = 1 << 20


def start_engine(
    folder,
    *,
    tp=1,
    files=None,
    lora=None,
    dtype="auto",
    budget=BUDGET,
    transport="auto",
    records_routing=False,
    **engine_args,
):
    import multiprocessing

    multiprocessing.current_process().daemon = False
    os.environ["OMP_NUM_THREADS"] = "1"
    kept.notices = []
    logging.getLogger("shardwise").addHandler(handler := logging.Handler())
    handler.emit = lambda record: kept.notices.append(record.getMessage())
    settings = ModelSettings(str(folder), dtype), GeneratorSettings("vllm", tp=tp, engine_args=engine_args)
    setup = GeneratorSetup(
        *settings,
        LoraSettings(rank=lora),
        "engine",
        list(range(tp)),
        budget,
        400,
        files=files,
        transport=transport,
        records_routing=records_routing,
    )
    kept.worker = GeneratorWorker(setup)
    return kept.notices


def python_for_images(folder):
    """An interpreter that finds torchvision. Its compiled part needs CUDA and is left out; images need its Python."""
    (folder / "sitecustomize.py").write_text(
        "import sys\nfor part in ('meta', 'autograd'): sys.modules[f'torchvision._{part}_registrations'] = sys"
    )
    (python := folder / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={folder}:{sys.prefix}/vision:$PYTHONPATH exec {sys.executable} "$@"'
    )
    python.chmod(0o700)
    return python


def vllm_model():
    """Of an engine with one rank."""
    return kept.worker._engine._llm.apply_model(lambda model: model)[0]


def generate(version, address=None):
    pulled = kept.worker.pull(address, version, 30).bytes if address else 0
    return pulled, from_worker(kept.worker, REQUESTS, SAMPLING)


def start_trainer(folder, address):
    import transformers

    kept.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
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


class Synced(NamedTuple):
    notices: list[str]
    pulled: int
    samples: list
    logprobs: list[float]
    expected: list[float]  # by transformers


def sync(host, folder, saved, **options):
    """Three real updates of the model in `folder`, each pulled by an engine. The last is left in `saved`."""
    address = free_address()
    with Process(host) as trainer, Process(host) as engine:
        trainer.call(start_trainer, folder, address)
        notices = engine.call(start_engine, folder, **options)
        for version in (1, 2, 3):
            trainer.call(update, version, saved)
            pulled, rollouts = engine.call(generate, version, address)
        expected = trainer.call(logprobs_by_transformers, rollouts)
    logprobs = [logprob for each in rollouts for logprob in each.logprobs]
    return Synced(notices, pulled, _samples(rollouts), logprobs, expected)


def fresh_samples(host, folder, **options):
    """Of an engine that loads the files by itself."""
    with Process(host) as engine:
        engine.call(start_engine, folder, files=WeightFiles(), **options)
        return _samples(engine.call(generate, 0)[1])


def _samples(rollouts):
    return [(each.response, each.logprobs) for each in rollouts]
