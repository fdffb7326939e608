"""Supervised fine-tuning: which tokens are trained, and that loss and gradient are plain transformers'."""

import json

import pytest
import torch
import transformers
from PIL import Image

from shardwise.errors import InputError
from shardwise.rl.algorithms.distribution import MODELS_OWN
from shardwise.rl.model.vision import Vision
from shardwise.run import sft
from shardwise.run.inputs import read_inputs
from tests.support.processes import run_ranks
from tests.support.trainers import config_for
from tests.trainer.test_learner import learner_for

TEMPLATES = {
    "plain": (
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}={{ call.function.arguments.x }}{% endfor %}"
        "<end>\n{% endfor %}{% if add_generation_prompt %}a:{% else %}<eos>{% endif %}"
    ),
    "strips reasoning": (
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:"
        "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('.')[-1] }}<end>\n"
        "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    ),
    "opens reasoning": (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:think{% endif %}"
    ),
    "moves the system message": (
        "{% for m in messages[1:] %}{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}{{ '?' if m.role == 'user' else '<eos>' }}{% endfor %}"
    ),
    "no end token": (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}{{ 'a:' * add_generation_prompt }}"
    ),
}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 3}}}]}


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def inputs_for(folder, scratch, rows, template="plain", *settings):
    (scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if template in TEMPLATES:
        (scratch / "template.jinja").write_text(TEMPLATES[template])
        template = scratch / "template.jinja"
    data = [f"data.train={scratch}/rows.jsonl", f"data.val={scratch}/rows.jsonl", f"data.template={template}"]
    return read_inputs(config_for(folder, "algorithm.loss=sft", f"run.dir={scratch}/run", *data, *settings))


def shown(inputs):
    """The first row's datums as text, with what is trained in brackets."""
    texts = []
    for datum in sft._Rows(inputs, trained=True).data(inputs.train[:1]):
        tokens = inputs.facts.tokenizer.convert_ids_to_tokens(datum.tokens.tolist())
        marked = (f"[{token}]" if weight else token for token, weight in zip(tokens, datum.weights, strict=True))
        texts.append("".join(marked).replace("][", ""))
    return texts


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("plain", {"prompt": "q", "answer": 7}, ["<bos>u:q<end>\na:[7<end>]"]),
        ("plain", {"prompt": chat("q", "r", "s"), "answer": "t"}, ["<bos>u:q<end>\na:r<end>\nu:s<end>\na:[t<end>]"]),
        ("plain", {"prompt": "q", "answer": chat("", "r")[1:]}, ["<bos>u:q<end>\na:[r<end>]"]),
        ("plain", {"prompt": "q", "answer": "r<end>s"}, ["<bos>u:q<end>\na:[r<end>s<end>]"]),
        ("plain", {"messages": chat("", "hi", "q", "r", "s")[1:]}, ["<bos>a:[hi<end>]\nu:q<end>\na:[r<end>]"]),
        (
            "plain",
            {"messages": [*chat("q"), CALL, {"role": "tool", "content": "9"}, *chat("", "9")[1:]]},
            ["<bos>u:q<end>\na:[f=3<end>]\nt:9<end>\na:[9<end>]"],
        ),
        (
            "strips reasoning",
            {"messages": chat("q", "hm.r", "s", "so.t")},
            ["<bos>u:q<end>\na:[hm.r<end>]", "<bos>u:q<end>\na:r<end>\nu:s<end>\na:[so.t<end>]"],
        ),
        (
            "opens reasoning",
            {"messages": chat("q", "r", "s", "think x")},
            ["u:q<end>a:[r<end>]u:s<end>a:think[ x<end>]"],
        ),
        (
            "moves the system message",
            {"messages": chat("q", "r", "s", "t", system="z")},
            ["z q?[r<eos>]", "q?r<eos>z s?[t<eos>]"],
        ),
        ("no end token", {"prompt": "q", "answer": "r"}, ["u:q\na:[r\n<eos>]"]),
        ("raw", {"prompt": "1+1=", "answer": 2}, ["<bos>1+1=[2<eos>]"]),
    ],
)
def test_each_reply_is_trained_through_its_end_token(tiny, tmp_path, template, row, expected):
    assert shown(inputs_for(tiny(), tmp_path, [row], template)) == expected


GOOD, LONG = {"prompt": "q", "answer": "r"}, {"prompt": "abcdefgh", "answer": "12"}


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "q"}, [], "nothing to train on"),
        ({"prompt": "q", "answer": [1, 2]}, [], "the answer must be a string, or messages"),
        ({"prompt": "q"}, ["raw"], "needs a text as its answer"),
        (GOOD | {"chat_template_kwargs": {"continue_final_message": True}}, [], "takes no continue_final_message"),
        (LONG, ["plain", "model.context=12"], "18 tokens is longer than the 12 that the model's context allows"),
    ],
)
def test_a_bad_row_is_named(tiny, tmp_path, row, settings, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2.*{message}"):
        inputs_for(tiny(), tmp_path, [GOOD, row], *settings)


@pytest.mark.parametrize(
    ("overlong", "rows", "first"),
    [
        ("drop", 1, "<bos>u:q<end>\na:[r<end>]"),
        ("truncate_left", 2, "defgh<end>\na:[12<end>]"),
        ("truncate_middle", 2, "<bos>u:abc\na:[12<end>]"),
        ("truncate_right", 1, "<bos>u:q<end>\na:[r<end>]"),
    ],
)
def test_overlong_rows_follow_the_config(tiny, tmp_path, caplog, overlong, rows, first):
    inputs = inputs_for(
        tiny(), tmp_path, [LONG, GOOD], "plain", "data.max_prompt_tokens=12", f"data.overlong={overlong}"
    )
    assert (len(inputs.train), shown(inputs)) == (rows, [first])
    assert "1 of 2 rows are longer than the 12 tokens" in caplog.text


ROWS = [
    {"messages": chat("what is 2+3?", "2+3=5. 5", "and 1?", "easy. 6", "sure?", "yes", system="be brief")},
    {"messages": chat("what is 2+4?", "hm. 6", system="be brief")},
    {"messages": chat("say hello", "hello")},
    {"messages": chat("a", "b. c", "d", "e")},
]


def plain_step(folder):
    """Each reply after its own prompt, through transformers' own template and loss."""
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    options, total, count = {"chat_template": TEMPLATES["strips reasoning"], "return_dict": False}, 0, 0
    for messages in (row["messages"] for row in ROWS):
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, **options)
            ids = torch.tensor([tokenizer.apply_chat_template(messages[: at + 1], **options)[:-1]])
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
            total += model(ids, labels=labels, num_items_in_batch=1).loss
            count += ids.shape[1] - len(prompt)
    (total / count).backward()
    return total.item() / count, {name: each.grad for name, each in model.named_parameters()}


def one_step(folder, scratch, rows, template):
    """The step's metrics, the validation before it, and the gradient."""
    scratch = scratch / str(torch.distributed.get_rank())
    scratch.mkdir()
    inputs, gradient = inputs_for(folder, scratch, rows, template), {}
    learner = learner_for(folder, micro_batch_tokens=90, distribution=MODELS_OWN)
    learner.optimizer.step = lambda: gradient.update({name: each.tolist() for name, each in learner.gradient().items()})
    validation = sft.validation_figures(learner, inputs)
    return sft.train_step(learner, inputs, inputs.train, 0.1).metrics, validation, gradient


def assert_as_plain(found, loss, gradient):
    metrics, validation, ours = found
    assert (metrics["loss"], validation["loss"]) == pytest.approx((loss, loss), abs=1e-5)
    torch.testing.assert_close({name: torch.tensor(each) for name, each in ours.items()}, gradient, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 3])
def test_loss_and_gradient_are_those_of_transformers(tiny, tmp_path, ranks):
    found = run_ranks(ranks, one_step, tiny(), tmp_path, ROWS, "strips reasoning")[0]
    assert_as_plain(found, *plain_step(tiny()))


def test_so_are_they_with_an_image_in_each_turn(tiny, tmp_path):
    folder, files = tiny("qwen2_5_vl"), [tmp_path / "red.png", tmp_path / "blue.png"]
    for file, width in zip(files, (56, 112), strict=True):
        Image.new("RGB", (width, 56), file.stem).save(file)
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    (tmp_path / "vision.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}{{ part.text or '" + image + "' }}"
        "{% endfor %}<eos>{% endfor %}{{ 'a:' * add_generation_prompt }}"
    )
    row = {"messages": chat("<image>?", "red", "and<image>", "blue"), "images": list(map(str, files))}
    (found,) = run_ranks(1, one_step, folder, tmp_path, [row], tmp_path / "vision.jinja")

    text = f"<bos>u:{image}?<eos>a:red<eos>u:and{image}<eos>a:blue<eos>"
    given = Vision(folder, {}).processor(
        text=[text], images=[list(map(Image.open, files))], add_special_tokens=False, return_tensors="pt"
    )
    labels = torch.full_like(given["input_ids"], -100)
    for place in (slice(13, 17), slice(-5, None)):
        labels[0, place] = given["input_ids"][0, place]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    loss = model(**given, labels=labels).loss
    loss.backward()
    assert_as_plain(found, loss.item(), {name: each.grad for name, each in model.named_parameters()})


def test_a_run_with_lora_learns_validates_and_resumes(runs):
    runs.data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    settings = [
        "algorithm.loss=sft",
        "sft.rows=3",
        "lora.rank=4",
        f"data.val={runs.data}",
        "trainer.micro_batch_tokens=200",
    ]
    runs.train("whole", *settings, "run.steps=4")
    runs.train("resumed", *settings, "run.steps=2")
    assert "resuming from" in runs.train("resumed", *settings, "run.steps=4").err
    assert [line["loss"] for line in runs.lines("resumed")] == [line["loss"] for line in runs.lines("whole")]
    assert runs.lines("whole")[-1]["val/loss"] < runs.lines("whole", "validation.jsonl")[0]["val/loss"]
