"""The demo's tool. Rooms were drawn at random, so a guest's name says nothing of the room."""

import json
from pathlib import Path

ROOMS = json.loads(Path(__file__).with_name("rooms.json").read_text())


def room(guest: str) -> int:
    """Look up the number of a guest's room.

    Args:
        guest: The guest's first name.
    """
    return ROOMS[guest]
