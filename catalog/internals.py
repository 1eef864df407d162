"""The way from a snapshot to its relations. Only code that stores or measures those may import this."""

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.state import State


def state_of(snapshot: Snapshot) -> State:
    return snapshot._state
