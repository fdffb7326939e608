"""Episodes without a run: a tokenizer that merges, templates with tools, and generators that are only an `ask`."""

import json
from concurrent.futures import Future
from contextlib import closing

import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from shardwise.rl.agents.episode import Model
from shardwise.rl.agents.orders import Rules
from shardwise.rl.agents.pool import EpisodePool
from shardwise.rl.agents.settings import AgentSettings
from shardwise.rl.data.examples import Example
from shardwise.rl.data.settings import DataSettings
from shardwise.rl.model import files
from shardwise.rl.model.prompting import make_renderer
from shardwise.rl.records.arrays import as_ids, as_reals
from shardwise.rl.records.requests import Drawn, Response, Sampling
from tests.support import models

ROW = Example("row 1", "what is 2+3?", "5", {"level": 1}, raw_answer=5)
TOOLS_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}<tool>{{ tool.function.name }}</tool>{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {% block said scoped %}{{ message.content }}{% endblock %}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def showing(said):
    """The template, with this expression for each message's content."""
    return TOOLS_TEMPLATE.replace("{{ message.content }}", "{{ " + said + " }}")


def merging_tokenizer(template=TOOLS_TEMPLATE):
    """Of bytes, with merges, so that many sequences of ids are not its own for their text."""
    merges = [("a", "b"), ("t", "h"), ("th", "e"), ("Ġ", "a"), ("i", "s"), ("o", "o")]
    tokens = ["<bos>", "<eos>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(BPE({token: at for at, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": ["<end>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def save_chat_model(folder, template=TOOLS_TEMPLATE):
    tokenizer = merging_tokenizer(template)
    models.save_tiny("llama", folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Stage:
    """A model's folder, with a pool for it. `agent` has the `agent.*` keys."""

    def __init__(self, folder, *, template=None, data=None, room=4096, retries=0, new_tokens=200, **agent):
        facts, data = files.read_facts(folder), DataSettings(**(data or {}))
        self.tokenizer = facts.tokenizer
        self.tokenizer.chat_template = template or self.tokenizer.chat_template
        self.renderer = make_renderer(folder, facts, data, {})
        self.sampling = Sampling(1.0, new_tokens, facts.vocabulary, facts.eos_ids, (), facts.placeholder_ids)
        rules = Rules(AgentSettings(**agent), data, room, "the model", str(folder))
        self.pool = EpisodePool(Model.of(rules, self.renderer, self.tokenizer), retries, 60)
        self.requests = []

    def close(self):
        self.pool.close()

    def submit(self, ask, function=None, example=ROW, seed=7):
        return self.pool.submit(example, seed, self.sampling, ask, function)

    def play(self, function, *replies, example=ROW):
        """One episode, whose replies are these texts or lists of ids."""
        return self.submit(self.scripted(*replies), function, example).result(60)

    def scripted(self, *replies):
        """An `ask` that gives each episode these replies in turn, and then the last again."""
        turns = {}

        def answer(request, home):
            turns[home] = turn = turns.get(home, -1) + 1
            reply = replies[min(turn, len(replies) - 1)]
            tokens = self.encode(f"{reply}<end>") if isinstance(reply, str) else reply
            return self._response(((token, -1.0) for token in tokens), request.sampling)

        return self._ask(answer)

    def sampled_by(self, model):
        """An `ask` on plain transformers."""

        def draws(request):
            generator, tokens = torch.Generator().manual_seed(request.seed), request.prompt.tolist()
            while True:
                logprobs = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
                tokens += torch.multinomial(logprobs.exp(), 1, generator=generator).tolist()
                yield tokens[-1], logprobs[tokens[-1]].item()

        return self._ask(torch.no_grad()(lambda request, _: self._response(draws(request), request.sampling)))

    def encode(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def read(self, turn=-1):
        """The text of what the engine was given."""
        return self.tokenizer.decode(self.requests[turn].prompt)

    def _ask(self, answer):
        def ask(requests, home=None):
            futures = [Future() for _ in requests]
            for request, future in zip(requests, futures, strict=True):
                self.requests.append(request)
                future.set_result(answer(request, home))
            return futures

        return ask

    def _response(self, draws, sampling):
        tokens, logprobs, reason = [], [], "length"
        for token, logprob in draws:
            tokens.append(token)
            logprobs.append(logprob)
            if token in sampling.eos_ids:
                reason = "eos"
            elif sampling.stop and any(stop in self.tokenizer.decode(tokens) for stop in sampling.stop):
                reason = "stop"
            if reason != "length" or len(tokens) == sampling.max_new_tokens:
                break
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        text = text[: min((text.index(stop) for stop in sampling.stop if stop in text), default=len(text))]
        return Response([Drawn(as_ids(tokens), as_reals(logprobs), 0)], reason, text)


def stage(folder, **settings):
    return closing(Stage(folder, **settings))
