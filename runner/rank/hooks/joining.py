"""Tells the keeper of each process group that the rank joins, so that it knows whether the nodes train together."""

import os
from typing import Any

from ..events import tell
from .late_imports import when_imported


def install(events: str) -> None:
    def hook(c10d: Any) -> None:
        # `init_process_group` is public, but libraries that a waiting Python imported hold their own reference to it.
        if not (set_default := getattr(c10d, "_update_default_pg", None)):
            # A group of no ranks never counts as one node's alone.
            tell(events, "joined")
            return

        def set_and_tell(group: Any) -> None:
            set_default(group)
            if group is not None:
                place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
                tell(events, "joined", rank=group.rank(), size=group.size(), place=place)

        c10d._update_default_pg = set_and_tell

    when_imported("torch.distributed.distributed_c10d", hook)
