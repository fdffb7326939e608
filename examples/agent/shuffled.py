"""The same tool with its answers shuffled among the guests. A model that relies on the tool now fails."""

import random

from hotel import ROOMS

SHUFFLED = dict(zip(ROOMS, random.Random(0).sample(list(ROOMS.values()), len(ROOMS)), strict=True))


def room(guest: str) -> int:
    """Look up the number of a guest's room.

    Args:
        guest: The guest's first name.
    """
    return SHUFFLED[guest]
