"""The trainer follows the generator's nuclei and experts, also once its own would be others."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise import Datum, InputError
from shardwise.rl.algorithms import scores
from shardwise.rl.algorithms.distribution import MODELS_OWN, Distribution
from shardwise.rl.algorithms.nucleus import restrict
from shardwise.rl.model import routing
from shardwise.rl.model.build import on_meta
from shardwise.rl.records.arrays import as_ids
from shardwise.rl.records.choices import MOST_LISTED, Choices, Nuclei, NucleusLog, RoutingShape
from shardwise.rl.records.packing import pack
from shardwise.rl.trainer import replay
from shardwise.rl.trainer.entries import DatumChecker
from shardwise.rl.trainer.fsdp.sharding import checkpoint_activations
from shardwise.rl.workers import codec
from tests.support import models
from tests.support.choices import read_by, routed_as
from tests.support.processes import run_ranks
from tests.support.trainers import ANY_MODEL

DISTRIBUTION = Distribution(0.7, 290, (3, 200))
SIZES = [1, 2, 40, MOST_LISTED, MOST_LISTED + 1, 250]
SHAPE = RoutingShape((0, 1), 4, 2)
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 1, "routed_scaling_factor": 2.5}


def entries_of(data, distribution=DISTRIBUTION, shape=SHAPE):
    """As a rank gets them."""
    entries = DatumChecker(ANY_MODEL, dict).entries(data, distribution, shape)
    return codec.decode(codec.encode(entries), list[type(entries[0])])


def sampled_and_then_changed():
    """Logits that are no longer the sampler's, the targets, their table, and the ids that each may be among."""
    random = torch.Generator().manual_seed(0)
    old, change = torch.randn(2, len(SIZES) + 1, 300, generator=random)
    logits = old + change
    logits[:, [3, 200, 295]] = 9.0
    possible = torch.tensor([id for id in range(290) if id not in DISTRIBUTION.banned])
    log, targets, members = NucleusLog(), [], []
    for row, size in enumerate(SIZES):
        order = possible[old[row, possible].argsort(descending=True)]
        targets.append(int(order[size - 1]))
        log.add(targets[-1], size, order[:MOST_LISTED].numpy())
        logits[row, targets[-1]] = -4.0
        if size > MOST_LISTED:
            others = [id for id in possible[logits[row, possible].argsort(descending=True)] if id != targets[-1]]
            order = torch.tensor([targets[-1], *others])
        members.append(order[:size])
    tokens = [7, 8, *targets, 9]  # the last was not sampled, but is trained
    datum = Datum(tokens, [0, 0] + [1] * (len(SIZES) + 1), choices=[Choices(2, log.nuclei())])
    return logits, torch.tensor(tokens[2:]), replay.nucleus_table(entries_of([datum])), [*members, possible]


def check_scores(on):
    logits, targets, table, members = sampled_and_then_changed()
    logits.requires_grad_()
    fused = scores.can_fuse(on, logits.dtype)
    logprobs, entropies = scores.score(logits.to(on), targets.to(on), DISTRIBUTION, fused=fused, nuclei=table)
    expected = []
    for row, ids in enumerate(members):
        within = torch.distributions.Categorical(logits=logits[row, ids] / 0.7)
        expected.append(torch.stack([within.log_prob((ids == targets[row]).int().argmax()), within.entropy()]))
    found, wanted = torch.stack([logprobs, entropies], 1).cpu(), torch.stack(expected)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), logits) for each in (found, wanted)))


def test_scores_and_gradients_are_over_the_samplers_ids():
    check_scores(torch.device("cpu"))


def restrict_a_slice():
    logits, targets, table, _ = sampled_and_then_changed()
    whole = restrict(logits, targets, table, DISTRIBUTION).chunk(2, 1)[dist.get_rank()]
    own = restrict(logits.chunk(2, 1)[dist.get_rank()], targets, table, DISTRIBUTION, dist.group.WORLD)
    return torch.equal(own, whole)


def test_logits_may_be_split_over_ranks():
    assert run_ranks(2, restrict_a_slice) == [True, True]


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3_moe", {}),
        ("qwen3_next", {}),
        ("qwen3_5_moe_text", {}),
        ("mixtral", {}),
        ("gpt_oss", {}),
        ("glm4_moe", GROUPED),
        ("deepseek_v3", GROUPED),
    ],
)
def test_routers_take_any_experts_and_still_learn(architecture, changes):
    plain = models.build(architecture, **changes)
    model, shape = copy.deepcopy(plain), routing.examine(plain)
    checkpoint_activations(model)
    tokens = torch.tensor([[4 + at * 7 % 41 for at in range(13)]])
    ranks = np.random.default_rng(0).random((13, len(shape.layers), shape.experts))
    wanted = ranks.argsort()[..., : shape.chosen]

    steering = routing.Replay(model)
    steering.follow(torch.tensor(wanted, dtype=torch.int16))
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    with routed_as(plain, wanted):
        expected = plain(tokens, labels=tokens).loss
    expected.backward()
    torch.testing.assert_close(loss, expected)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, msg=name)
    assert all(router.weight.grad.any() for router in routing.routers_of(model).values())

    tally, own = steering.tally().numpy(), read_by(plain, tokens[0])[1]
    assert tally[0, :-1].tolist() == np.bincount(wanted[:, 0].ravel(), minlength=shape.experts).tolist()
    assert tally[0, -1] == sum(len(set(one) - set(other)) for one, other in zip(own[:, 0], wanted[:, 0], strict=True))
    for free in (torch.full(wanted.shape, -1), None):
        steering.follow(free)
        torch.testing.assert_close(model(tokens, use_cache=False).logits, plain(tokens).logits)


def test_the_figures_of_a_pass():
    assert replay.routing_metrics(np.array([[6.0, 2, 0, 0, 1], [2, 2, 2, 2, 3]])) == {
        "routing/changed": 4 / 16,
        "routing/load_max": (3 + 1) / 2,
        "routing/idle": 2 / 8,
    }


def test_a_router_that_would_give_an_expert_no_weight_is_refused():
    """DeepSeek-V2 reads its weights after it has masked the groups that it did not choose."""

    def examined(method):
        config = transformers.DeepseekV2Config(
            num_hidden_layers=2, num_experts_per_tok=2, topk_method=method, **GROUPED
        )
        return routing.examine(on_meta("", torch.bfloat16, config))

    assert examined("greedy") == RoutingShape((0, 1), 8, 2)
    with pytest.raises(InputError, match="cannot replay DeepseekV2"):
        examined("group_limited_greedy")


def test_packing_shares_only_tokens_that_are_routed_alike():
    usual = np.tile(np.uint8([[0, 1], [2, 3]]), (8, 1, 1))
    other = usual.copy()
    other[4] = [[2, 3], [0, 1]]  # these predict token 4, so they read token 3
    routings = [[Choices(0, experts=each)] for each in (usual, other, usual, other)] + [[]]
    data = [Datum([1, 2, 3, 4, 5, 6, 10 + at, 7], [0] * 7 + [1], choices=each) for at, each in enumerate(routings)]
    entries = entries_of(data)
    row = pack([entry.line() for entry in entries])
    assert len(row.tokens) == 3 + 2 * 3 + 4 + 7
    experts = replay.experts_along(entries, row.paths, len(row.tokens))
    for path, wanted in zip(row.paths, [usual[1:], other[1:]] * 2 + [np.full((7, 2, 2), -1)], strict=True):
        np.testing.assert_array_equal(experts[path], wanted)

    unrouted = entries_of(data, shape=None)
    assert len(pack([entry.line() for entry in unrouted]).tokens) == 6 + 5
    assert replay.experts_along(unrouted, row.paths, len(row.tokens)) is None


def test_cross_entropy_is_over_all_ids():
    datum = Datum([1, 2], [0, 1], choices=[Choices(1, Nuclei(as_ids([1]), as_ids([])))])
    assert replay.nucleus_table(entries_of([datum])).numel()
    assert not replay.nucleus_table(entries_of([datum], MODELS_OWN)).numel()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("all", "must be those of a trajectory's datum, not a str"),
        (Choices(2, Nuclei(as_ids([1, 1]), as_ids([]))), "has 3 tokens, but its choices reach from 2 to 4"),
        (Choices(1, Nuclei(as_ids([3]), as_ids([5]))), "do not have the sizes that they state"),
        (Choices(1, Nuclei(as_ids([2]), as_ids([-5]))), "ids beyond the model's vocabulary"),
        (Choices(1, experts=np.zeros((2, 3, 2), np.uint8)), "chooses 2 in each of 2 layers"),
        (Choices(1, experts=np.full((2, 2, 2), 4)), "from 4 to 4; this model has 4"),
    ],
)
def test_choices_that_do_not_fit_are_refused(choices, message):
    with pytest.raises(InputError, match=f"datum 0: .*{message}"):
        entries_of([Datum([1, 2, 4], [0, 1, 1], choices=[choices])])
