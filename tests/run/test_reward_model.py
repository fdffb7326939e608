"""`reward=model:PATH` in whole runs, judged by plain transformers."""

import json

import pytest
import torch
import transformers
from tokenizers.processors import BertProcessing

import shardwise
from shardwise import InputError
from shardwise.rl.data.examples import Example
from shardwise.rl.rewards.model import RewardModel
from shardwise.rl.rewards.scorer import RewardFailedError
from shardwise.rl.trainer.ranks import Trainer
from tests.run.test_session import ROWS, config_of, in_a_driver
from tests.support import models
from tests.support.episodes import merging_tokenizer
from tests.support.runs import REWARDS

ASKED = [{"role": "user", "content": "a" * 11}]


def save_classifier(folder, kind="llama", **changes):
    """With a tokenizer and a template that are not the policy's. The encoder has no template."""
    tokenizer = merging_tokenizer()
    changes = {"num_labels": 1, "vocab_size": len(tokenizer), **changes}
    if kind == "bert":
        tokenizer.chat_template, tokenizer.sep_token = None, "<end>"
        tokenizer.backend_tokenizer.post_processor = BertProcessing(("<end>", 2), ("<bos>", 0))
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids"]
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.BertConfig(initializer_range=0.3, **sizes, **changes)
    else:
        config = models.config(kind, **changes)
    torch.manual_seed(1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def plain_logits(folder, conversations):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = []
    for messages in conversations:
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
        else:
            inputs = tokenizer(*([each["content"]] for each in messages), return_tensors="pt")
            assert inputs["token_type_ids"].any()
        logits.append(model(**inputs).logits.item())
    assert len(set(logits)) > 1
    return pytest.approx(logits, abs=1e-5)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


def samples(runs, *names):
    return [line for name in names for line in runs.lines("run", f"samples/{name}.jsonl")]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", "trainer.ranks=2 launch.colocate=true"),
        ("bert", "rollout.ahead=1"),
        pytest.param("bert", "trainer.ranks=3", marks=pytest.mark.all_pairs),
        pytest.param("llama", "sync.mode=direct lora.rank=2 algorithm.filter_by=reward", marks=pytest.mark.all_pairs),
    ],
)
def test_training_validation_and_eval_get_the_logit_of_plain_transformers(runs, kind, layout):
    folder = save_classifier(runs.root / "classifier", kind)
    reward = f"reward=model:{folder},{REWARDS}:vowels", "scoring.weights=2,0.5"
    runs.train("run", *reward, f"data.val={runs.data}", *layout.split())
    lines = samples(runs, "val-0", "step-1", "step-2", "step-3", "val-3")
    if "ahead" not in layout:
        outcome = runs.main(["eval", runs.root / "run", "--samples", runs.root / "run" / "samples" / "eval.jsonl"])
        assert outcome.code == 0, outcome.err
        assert json.loads(outcome.out) == pytest.approx(runs.lines("run", "validation.jsonl")[-1], abs=1e-5)
        lines += samples(runs, "eval")
    assert [line["parts"]["model"] for line in lines] == plain_logits(folder, [line["messages"] for line in lines])
    assert all(
        line["reward"] == pytest.approx(2 * line["parts"]["model"] + line["parts"]["vowels"] / 2) for line in lines
    )


@pytest.mark.all_pairs
def test_a_resume_scores_bit_for_bit_and_notices_another_reward_model(runs):
    reward = f"reward=model:{save_classifier(runs.root / 'classifier')}", "checkpoint.every=2"
    runs.train("run", *reward)
    whole = runs.results("run")
    (runs.root / "run" / "checkpoints" / "step-3").rename(runs.root / "step-3")
    assert "has changed" not in runs.train("run", *reward).err
    assert runs.results("run") == whole
    save_classifier(runs.root / "classifier", num_hidden_layers=1)
    assert "reward: the file of model:" in runs.train("run", *reward).err


async def two_turns(policy, row):
    messages = [{"role": "user", "content": row["prompt"]}]
    messages += [(await policy.chat(messages)).message, {"role": "user", "content": "and?"}]
    await policy.chat(messages)


def roll_out_while_training(config):
    with shardwise.Session(config) as session:
        single = session.rollout(ROWS[:2], n=2).result(60)
        episodes = session.rollout(ROWS[2:4], two_turns, n=2)
        while not episodes.done():
            session.forward_backward(single[0][0].data(1.0))
        return [(each.messages, each.reward, each.parts) for group in (*single, *episodes.result()) for each in group]


def test_a_sessions_replies_and_episodes_are_scored_beside_its_own_passes(runs, classifier):
    config = config_of(runs, "run", f"reward=model:{classifier}", "trainer.micro_batch_tokens=200")
    conversations, rewards, parts = zip(*in_a_driver(runs, roll_out_while_training, config), strict=True)
    assert ([len(each) for each in conversations], parts) == ([2] * 4 + [4] * 4, ({},) * 8)
    assert list(rewards) == plain_logits(classifier, conversations)


def break_classifying():
    Trainer.classify = lambda *_: Trainer.absent


def test_an_error_in_classifying_ends_the_run(runs, classifier):
    with pytest.raises(AttributeError, match="absent"):
        runs.attempt("run", f"reward=model:{classifier}", prepare=break_classifying)


def test_a_model_that_could_give_no_score_is_refused_from_its_files(tmp_path, tiny):
    headless = save_classifier(tmp_path / "headless")
    models.edit_weights(headless / "model.safetensors", {"score.weight": None})
    untokenised = save_classifier(tmp_path / "untokenised")
    for file in untokenised.glob("tokenizer*"):
        file.unlink()
    faults = {
        tiny(): "holds a LlamaForCausalLM, and not a classifier",
        save_classifier(tmp_path / "two", num_labels=2): "has 2 labels",
        save_classifier(tmp_path / "small", vocab_size=100): "and the model only 100",
        headless: "(?s)do not fit its config.*score.weight",
        untokenised: "tokenizer",
        tmp_path: "has no config.json",
    }
    for folder, message in faults.items():
        with pytest.raises(InputError, match=message) as raised:
            RewardModel(f"model:{folder}", weights=True)
        assert str(raised.value).startswith("reward: ") and "model.path" not in str(raised.value)


def test_a_conversation_that_is_too_long_is_never_cut(tmp_path, caplog):
    model = RewardModel(f"model:{save_classifier(tmp_path, max_position_embeddings=40)}", weights=True)
    assert len(model.tokenise([*ASKED, {"role": "assistant", "content": "c" * 9}], "row 1").tokens) == 40
    with pytest.raises(RewardFailedError, match="on row 1: the conversation has 41 tokens, and the model reads 40"):
        model.tokenise([*ASKED, {"role": "assistant", "content": "c" * 10}], "row 1")
    rows = [(Example("row 1", "", None, {}), ASKED)] * 2000
    model.check(rows, 9)
    assert "may not fit" not in caplog.text
    model.check(rows, 10)
    assert "a reply of 10 may not fit" in caplog.text
    with pytest.raises(InputError, match="last: the prompt takes 41 of the 40 tokens"):
        model.check([*rows, (Example("last", "", None, {}), [{"role": "user", "content": "a" * 21}])], 1)
