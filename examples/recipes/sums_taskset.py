"""A small verifiers taskset, to try verifiers_env.py with: TASKSET=sums_taskset"""

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def right(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply)


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self) -> list[Sum]:
        pairs = [(a, b) for a in range(1, 5) for b in range(1, 5)]
        return [Sum(SumData(prompt=f"What is {a} + {b}?", answer=str(a + b)), self.config.task) for a, b in pairs]
