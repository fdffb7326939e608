"""Nothing in the package starts background work except through `threads`, and a test makes each piece of it raise."""

import ast
from pathlib import Path

import pytest

import shardwise
from shardwise.rl.trainer.fsdp.optimizer import StreamedAdamW
from shardwise.rl.trainer.settings import OffloadSettings
from tests.support.processes import run_ranks
from tests.trainer.test_optimizer import advance, make

PACKAGE, TESTS = Path(shardwise.__file__).parent, Path(__file__).parent
OURS = {"threads.start", "threads.Pool", "threads.Loop", "threads.start_task"}
OTHER_WAYS = {
    *("Thread", "Timer", "ThreadPool", "ThreadPoolExecutor", "ProcessPoolExecutor", "start_new_thread"),
    *("create_task", "ensure_future", "TaskGroup", "run_in_executor", "run_coroutine_threadsafe"),
    *("call_soon", "call_later", "call_at"),
}
MADE_TO_RAISE = {
    "accept": "sync/test_faults.py::test_the_failure_of_an_accepting_thread_reaches_the_next_push",
    "answer": "run/test_remote.py::test_a_worker_whose_answering_task_raises_ends",
    "answers": "run/test_scorer.py::test_an_error_in_reading_answers_reaches_the_waiter",
    "beat": "run/test_scorer.py::test_a_worker_whose_thread_raises_says_why_and_ends",
    "blocking": "agents/test_tools.py::test_whatever_goes_wrong_in_a_call_is_told_to_the_model",
    "call": "run/test_scorer.py::test_a_call_over_the_limit_says_so",
    "classify": "run/test_reward_model.py::test_an_error_in_classifying_ends_the_run",
    "deliver": "generator/test_replicas.py::test_an_error_in_the_background_reaches_every_future",
    "episode": "agents/test_pool.py::test_an_error_of_the_pools_background_work_reaches_the_episodes",
    "episode-loop": "agents/test_pool.py::test_an_error_of_the_pools_background_work_reaches_the_episodes",
    "episodes": "agents/test_pool.py::test_an_error_of_the_pools_background_work_reaches_the_episodes",
    "download": "bucket/test_faults.py::test_the_failure_of_a_download_thread_reaches_the_pull",
    "feeder": "run/test_scorer.py::test_a_feeders_error_reaches_every_job",
    "fetch": "generator/test_replicas.py::test_running_ahead_a_replica_samples_on_while_it_fetches",
    "follow": "generator/test_vllm_follower.py::test_an_error_of_the_follower_reaches_the_requests_that_wait",
    "gateway": "agents/test_gateway.py::test_the_failure_of_the_server_is_recorded",
    "gateway-client": "agents/test_gateway.py::test_a_failure_while_a_request_waits_gives_500",
    "gateway-reply": "agents/test_gateway.py::test_a_failure_while_a_request_waits_gives_500",
    "judge": "rewards/test_judge.py::test_a_reply_with_no_score_is_a_failure",
    "keep": "generator/test_replicas.py::test_an_error_in_the_background_reaches_every_future",
    "lane": "sync/test_faults.py::test_the_failure_of_a_lane_reaches_the_pull",
    "linger": "sync/test_faults.py::test_the_failure_of_a_lingering_catalog_is_logged",
    "listen": "run/test_scorer.py::test_a_worker_whose_thread_raises_says_why_and_ends",
    "loop-closer": "agents/test_pool.py::test_an_error_in_leaving_a_loop_reaches_the_episodes",
    "prefetch": "test_background_work.py::test_the_failure_of_the_optimizers_prefetch_reaches_the_step",
    "pulse": "agents/test_pool.py::test_an_error_of_the_pools_background_work_reaches_the_episodes",
    "rejoin": "sync/test_faults.py::test_the_failure_of_the_rejoining_thread_reaches_the_next_push",
    "relay": "run/test_ray.py::test_the_failure_of_a_relay_ends_its_worker",
    "request": "store/test_run_folder.py::test_a_store_that_fails_is_not_taken_for_an_empty_one",
    "reward": "run/test_scorer.py::test_an_error_in_a_reward_task_reaches_the_waiter",
    "sampler": "run/test_inputs.py::test_an_error_on_the_samplers_thread_ends_the_run",
    "save": "checkpoint/test_durability.py::test_an_error_of_a_background_saves_thread_reaches_whoever_waits",
    "serve": "sync/test_faults.py::test_the_failure_of_a_serving_thread_reaches_its_peer",
    "signals": "run/test_scorer.py::test_a_worker_whose_thread_raises_says_why_and_ends",
}


def nodes_of_the_package():
    for path in sorted(PACKAGE.rglob("*.py")):
        if path != PACKAGE / "base" / "threads.py":
            for node in ast.walk(ast.parse(path.read_text())):
                yield path.relative_to(PACKAGE), node


def name_used_by(node):
    match node:
        case ast.Attribute(attr=name) | ast.Name(id=name) | ast.alias(name=name):
            return name
    return None


def test_no_module_starts_background_work_another_way():
    found = [f"{path}:{node.lineno}" for path, node in nodes_of_the_package() if name_used_by(node) in OTHER_WAYS]
    assert found == []


def test_all_background_work_is_in_the_table():
    starts = [
        node for _, node in nodes_of_the_package() if isinstance(node, ast.Call) and ast.unparse(node.func) in OURS
    ]
    assert sorted(ast.literal_eval(call.args[0]) for call in starts) == sorted(MADE_TO_RAISE)


@pytest.mark.parametrize("name", MADE_TO_RAISE)
def test_the_table_names_tests_that_exist(name):
    file, _, test = MADE_TO_RAISE[name].partition("::")
    assert f"\ndef {test}(" in (TESTS / file).read_text()


def step_without_a_prefetch(folder):
    StreamedAdamW._fetch = lambda *_: {}["on purpose"]
    advance(*make(OffloadSettings("host"), folder), 1)


def test_the_failure_of_the_optimizers_prefetch_reaches_the_step(tmp_path):
    with pytest.raises(KeyError, match="on purpose"):
        run_ranks(1, step_without_a_prefetch, tmp_path)
