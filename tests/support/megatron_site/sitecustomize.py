"""Python runs this at its start if the folder is on its path. It calls `without_cuda` once Megatron is imported."""

import importlib.util
import sys
from pathlib import Path


class _AfterMegatron:
    def find_spec(self, name, *_):
        if name == "shardwise.rl.trainer.megatron.start":  # which asks for CUDA before it imports Megatron
            importlib.import_module("megatron.core")
        if name != "megatron.core":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            execute(module)
            sys.modules["megatron"].core = module  # Python would do so only after this returns
            sys.path.append(str(Path(__file__).parents[3]))
            importlib.import_module("tests.support.megatron").without_cuda()

        spec.loader.exec_module = execute_and_adapt
        return spec


sys.meta_path.insert(0, _AfterMegatron())
