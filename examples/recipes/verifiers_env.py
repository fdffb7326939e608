"""Train on the verifiers taskset named by TASKSET: agent.rollout=examples/recipes/verifiers_env.py:rollout

Run as a script, it prints a row for each task, for data.train.
"""

import json
import os
import uuid

import verifiers.v1 as vf

CONFIG = vf.resolve_env_config(
    {
        "taskset": {"id": os.environ["TASKSET"]},
        # verifiers' own defaults are a shell for the model, in a remote sandbox.
        "agent": {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}},
    }
)
TASKS = list(vf.load_environment(CONFIG).taskset)


async def rollout(policy, row):
    variable = f"POLICY_API_KEY_{uuid.uuid4().hex}"  # verifiers takes a key only from the environment
    os.environ[variable] = policy.api_key
    try:
        client = vf.EvalClientConfig(base_url=policy.base_url, api_key_var=variable)
        environment = vf.load_environment(CONFIG)
        async with environment.serving():
            episode = await environment.run_episode(TASKS[row["task"]], vf.ModelContext(policy.model, client))
    finally:
        del os.environ[variable]
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RuntimeError("; ".join(error.message for error in errors))
    (trace,) = episode.traces
    return {name: reward.value for name, reward in trace.rewards.items() if reward is not None}


if __name__ == "__main__":
    for index in range(len(TASKS)):
        print(json.dumps({"task": index}))
