"""What a run needs of a vLLM worker's model runner, and vLLM alone does not do."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor


def report_nucleus_sizes(worker: Any) -> None:
    """In place of each sampled token's rank, report minus the number of ids that it was drawn among.

    vLLM's own `return_sampling_mask` needs a top-k and its second model runner, and would send every id.
    """
    if worker.use_v2_model_runner:
        from vllm.v1.worker.gpu.sample import sampler

        sampler.compute_topk_scores = partial(_with_sizes, sampler.compute_topk_scores)
    else:
        first = worker.model_runner.sampler
        first.gather_logprobs = partial(_with_sizes, first.gather_logprobs)


def record_routing(worker: Any) -> None:
    """Give the first model runner, which a CPU uses, the recorder of experts that vLLM gives only the second."""
    from vllm.distributed.aux_output_connector.worker import get_aux_output_connector

    runner = worker.model_runner
    recorder = get_aux_output_connector(runner.get_model(), worker.vllm_config, runner.kv_cache_config)
    runner.execute_model = partial(_begin_step, recorder, runner.execute_model)
    runner.sample_tokens = partial(_end_step, recorder, runner, runner.sample_tokens)


def allow_prompts_in_parts(worker: Any) -> None:
    """For a CPU. After a part of a prompt the first runner winds its random generator back, which only a GPU's can."""
    if not worker.use_v2_model_runner:
        runner = worker.model_runner
        runner.sample_tokens = partial(_sparing_generators, runner, runner.sample_tokens)


METHODS = {method.__name__: method for method in (report_nucleus_sizes, record_routing, allow_prompts_in_parts)}


def _with_sizes(gather: Callable[..., Any], processed: Tensor, likeliest: int, *arguments: Any, **named: Any) -> Any:
    """`processed` are logits or log-probabilities, after top-p and top-k."""
    gathered = gather(processed, likeliest, *arguments, **named)
    if not likeliest:
        return gathered
    return gathered._replace(selected_token_ranks=-(processed > -torch.inf).sum(1))


def _sparing_generators(runner: Any, sample: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """A row whose prompt is not yet read draws a token that is thrown away. It does so without its own generator."""
    generators = runner.input_batch.generators
    spared = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
    try:
        return sample(*arguments, **named)
    finally:
        generators.update(spared)


def _begin_step(recorder: Any, execute: Callable[..., Any], scheduled: Any, *arguments: Any, **named: Any) -> Any:
    recorder.begin_step(scheduled.aux_output_connector_metadata)
    return execute(scheduled, *arguments, **named)


def _end_step(recorder: Any, runner: Any, sample: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    output, rows = sample(*arguments, **named), runner.input_batch.num_reqs
    batch = SimpleNamespace(
        req_ids=runner.input_batch.req_ids,
        query_start_loc_np=runner.query_start_loc.np,
        num_computed_tokens_np=runner.input_batch.num_computed_tokens_cpu[:rows],
    )
    if pending := recorder.prepare_output(batch):  # only the first rank has any
        sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
        pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
        output.aux_output_connector_output = pending.process_output()
    return output
