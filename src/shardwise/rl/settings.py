from typing import Annotated

from shardwise.settings import Count, Fraction, PositiveOrZero, Section, doc


class AlgorithmSettings(Section, frozen=True):
    clip_low: Annotated[Fraction, doc("the probability ratio is clipped below at 1 minus this")] = 0.2
    clip_high: Annotated[PositiveOrZero, doc("the probability ratio is clipped above at 1 plus this")] = 0.2
    kl_coef: Annotated[PositiveOrZero, doc("weight of the KL term; above 0, a frozen reference is loaded")] = 0.0
    mini_batches: Annotated[Count, doc("optimizer updates that a step's groups are divided into")] = 1
    epochs: Annotated[Count, doc("passes over a step's samples")] = 1
