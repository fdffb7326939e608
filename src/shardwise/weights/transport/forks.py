"""Keep our sockets and locks out of forked children, such as a `DataLoader`'s.

A child that outlived us would hold our port, and would keep our connections open so that peers took us for alive.
"""

import contextlib
import os
import weakref
from typing import Protocol


class _Closable(Protocol):
    def close(self) -> None: ...


_ours: weakref.WeakSet[_Closable] = weakref.WeakSet()


def close_in_children(resource: _Closable) -> None:
    """Have each forked child close its copy of a socket or file. The parent's stays open."""
    _ours.add(resource)


def _close_copies() -> None:
    for resource in list(_ours):
        with contextlib.suppress(OSError):
            resource.close()
    _ours.clear()


os.register_at_fork(after_in_child=_close_copies)
