"""What the config's sections are made of. Each layer declares its own section, with no heavy import."""

from typing import Annotated

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=1, le=2**40)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
PositiveOrZero = Annotated[float, Meta(ge=0, le=1e12)]
Number = Annotated[float, Meta(ge=-1e12, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]
Size = Annotated[str, Meta(extra={"size": True})]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


def doc(description: str) -> Meta:
    return Meta(description=description)
