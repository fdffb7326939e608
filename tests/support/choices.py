"""Judge nuclei and experts by plain transformers."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.choices import MOST_LISTED
from shardwise.rl.records.requests import Request, Sampling
from tests.support.replies import finish

WIDE = {"vocab_size": 210}  # so that a nucleus may be too wide to list
TOP_P = Sampling(0.35, 12, 200, (), (), (5,), top_p=0.9, trained=True)
SAMPLINGS = [
    TOP_P,
    replace(TOP_P, temperature=1.2, max_new_tokens=5),
    replace(TOP_P, top_p=1.0, top_k=7),
    replace(TOP_P, top_p=0.08, top_k=30, max_new_tokens=9),
    replace(TOP_P, top_p=1.0),
    replace(TOP_P, trained=False),
]


def mixtures_of(model):
    return [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]


@torch.no_grad()
def read_by(model, tokens):
    """The logits, and the experts that each token was sent to, sorted."""
    noted = []
    with ExitStack() as hooks:
        for block in mixtures_of(model):
            hooks.enter_context(block.experts.register_forward_pre_hook(lambda _, inputs: noted.append(inputs[1])))
        logits = model(torch.tensor([list(map(int, tokens))])).logits[0]
    return logits, torch.stack(noted, 1).sort().values.numpy()


@contextmanager
def routed_as(model, experts):
    """Its tokens go to these experts, [tokens, layers, chosen], with weights by the formulas of the models' papers."""
    config = model.config

    def reroute(ids):
        def hook(router, inputs, output):
            is_sigmoid = hasattr(router, "e_score_correction_bias")
            weights = (output[0].sigmoid() if is_sigmoid else output[0].softmax(1)).gather(1, ids)
            if getattr(config, "norm_topk_prob", True):
                weights = weights / weights.sum(1, keepdim=True)
            return output[0], weights * (config.routed_scaling_factor if is_sigmoid else 1), ids

        return hook

    with ExitStack() as hooks:
        for block, ids in zip(mixtures_of(model), torch.tensor(experts).long().unbind(1), strict=True):
            router = block.router if hasattr(block, "router") else block.gate
            hooks.enter_context(router.register_forward_hook(reroute(ids)))
        yield


def sampled_from(logits, sampling):
    """The log-probabilities that transformers' own sampler would draw from."""
    scores = logits[:, : sampling.vocabulary] / sampling.temperature
    scores[:, list(sampling.banned)] = -torch.inf
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    return transformers.TopPLogitsWarper(sampling.top_p)(None, scores).log_softmax(1)


def assert_chosen_by(model, request, begun, output, tolerance):
    """For an engine's output. Returns the sizes of its nuclei."""
    sampling, context = request.sampling, [*request.prompt, *begun]
    logits, experts = read_by(model, [*context, *output.tokens][:-1])
    logprobs = sampled_from(logits[len(context) - 1 :], sampling)
    assert output.logprobs == pytest.approx(logprobs[range(len(logprobs)), output.tokens].numpy(), abs=tolerance)
    if not sampling.trained:
        assert output.experts is None and output.nuclei is None
        return []
    known = len(context) if len(begun) else request.routed
    np.testing.assert_array_equal(np.sort(output.experts), experts[max(known - 1, 0) :])
    if sampling.top_p == 1 and not sampling.top_k:
        assert output.nuclei is None
        return []
    sets = [set(row.isfinite().nonzero()[:, 0].tolist()) for row in logprobs]
    assert output.nuclei.sizes.tolist() == list(map(len, sets))
    listed = np.split(output.nuclei.others, output.nuclei.counts().cumsum()[:-1])
    for token, members, others in zip(output.tokens, sets, listed, strict=True):
        assert set(others) == (members - {token} if len(members) <= MOST_LISTED else set())
    return list(map(len, sets))


def check_choices(engine, model, prompt_length=20, tolerance=1e-4):
    """Replies of many kinds together, some taken out and put back, and then later turns that follow them."""
    prompt = as_ids([4 + at * 7 % 41 for at in range(prompt_length)])
    requests = [Request(prompt if id % 2 else prompt[: -id or None], id, each) for id, each in enumerate(SAMPLINGS * 2)]
    for id, request in enumerate(requests):
        engine.add(id, request, turn=0)
    outputs = {}
    while 0 in engine.queued():
        outputs |= {each.id: each for each in engine.step()}
    outputs |= {each.id: each for _ in range(2) for each in engine.step()}
    begun = {id: engine.abort(id) for id in range(len(requests))[::3] if id not in outputs}
    assert any(len(each.tokens) for each in begun.values())
    sizes = []
    for id, part in begun.items():
        if len(part.tokens):
            sizes += assert_chosen_by(model, requests[id], [], part, tolerance)
        if part.stop_reason:
            outputs[id] = part._replace(id=None)
        else:
            engine.add(id, requests[id], part.tokens, turn=0)
    outputs |= finish(engine, len(requests) - len(outputs))

    later = []
    for id, request in enumerate(requests):
        before = begun[id].tokens if id in begun and outputs[id].id is not None else as_ids([])
        sizes += assert_chosen_by(model, request, before, outputs[id], tolerance)
        history = np.concatenate([request.prompt, before, outputs[id].tokens])
        # Another episode may come upon the same cached tokens, and it has none of their experts.
        routed = len(history) if id % 2 else 0
        later.append(Request(as_ids([*history, *range(6, 6 + id % 3)]), id, TOP_P, routed=routed))
        engine.add(id, later[id], turn=1)
    for id, output in finish(engine, len(later)).items():
        sizes += assert_chosen_by(model, later[id], [], output, tolerance)
    assert min(sizes) == 1 and any(1 < size <= MOST_LISTED for size in sizes) and max(sizes) > MOST_LISTED
