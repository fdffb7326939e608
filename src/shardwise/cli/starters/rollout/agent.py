"""An agent as an async function: it asks the policy for replies as it likes, and returns the episode's reward."""

import re

from shardwise import Policy


async def rollout(policy: Policy, row: dict[str, str]) -> float:
    """Ask, and after a wrong answer ask once more, for half the reward."""
    messages = [
        {"role": "system", "content": "Reply with only the number."},
        {"role": "user", "content": row["prompt"]},
    ]
    for reward in (1.0, 0.5):
        reply = await policy.chat(messages)
        if re.findall(r"\d+", reply.text)[-1:] == [row["answer"]]:
            return reward
        messages += [reply.message, {"role": "user", "content": f"Try again. {row['prompt']}"}]
    return 0.0
