"""The half of `refit_megatron.py`'s peer that runs in each of vLLM's ranks, as their `worker_extension_cls`."""

import math

import torch
import torch.distributed as dist
from vllm.model_executor.layers import utils

from shardwise.weights.distributed import open_store

# The plain weights stay beside the packed ones, so that `load_weights` has somewhere to write.
_pack = utils.dispatch_cpu_unquantized_gemm
utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: _pack(layer, False)


class BucketReceiver:
    def join_stages(self, ports: list[int], buckets: list[list[dict[str, list[int]]]]) -> None:
        """For each stage, where it listens, and the shapes by name in each of its buckets."""
        stores = [open_store("127.0.0.1", port, host=False, timeout=60) for port in ports]
        size = 1 + dist.get_world_size()
        self.stages = [
            (dist.ProcessGroupGloo(store, 1 + dist.get_rank(), size), own)
            for store, own in zip(stores, buckets, strict=True)
        ]
        self.bucket = torch.empty(max(sum(map(math.prod, each.values())) for own in buckets for each in own))

    def receive_buckets(self) -> None:
        def arriving():
            for link, buckets in self.stages:
                for shapes in buckets:
                    sizes = list(map(math.prod, shapes.values()))
                    link.broadcast(self.bucket[: sum(sizes)], 0).wait()
                    for name, part in zip(shapes, self.bucket[: sum(sizes)].split(sizes), strict=True):
                        yield name, part.view(shapes[name])

        model = self.get_model()
        model.load_weights(arriving())
        for layer in model.modules():
            if hasattr(layer, "cpu_linear"):
                layer.quant_method.process_weights_after_loading(layer)
