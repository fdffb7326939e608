import pytest

from shardwise.rl.rewards.builtin import BUILT_IN


@pytest.mark.parametrize(
    ("name", "completion", "answer", "reward"),
    [
        ("last_number", "3 + 5 = 8.", "8", 1),
        ("last_number", "8, or 9", "8", 0),
        ("last_number", "$1,250.50", "so 2 * x\n#### 1250.5", 1),
        ("last_number", "1,2,3", "3", 1),
        ("last_number", "it is -4", "4", 0),
        ("last_number", "9-4", "4", 1),
        ("last_number", "about .5", "0.5", 1),
        ("last_number", "", "0", 0),
        ("math_verify", r"so \boxed{\frac{1}{2}}", "0.5", 1),
        ("math_verify", "She has $1,250 left.", "2 + 3 = 5\n#### 1,250", 1),
        ("math_verify", r"\boxed{5}", "2 + 3 = 5\n#### 18", 0),
        ("exact_match", " 007\n", "007", 1),
        ("exact_match", "7", "007", 0),
        ("contains", "in Paris.", "Paris", 1),
        ("contains", "in Rome.", "Paris", 0),
    ],
)
def test_built_in_rewards(name, completion, answer, reward):
    assert BUILT_IN[name](completion, answer) == reward
