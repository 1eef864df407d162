"""The past readouts that a user may see, for the console and for clients."""

from shoal.auth import users
from shoal.auth.users import User
from shoal.catalog.snapshot import Snapshot
from shoal.engine import Engine
from shoal.experiments.report import history


def readable_readouts(
    engine: Engine, snapshot: Snapshot, user: User, database: str | None, experiment: str | None
) -> list[history.Readout]:
    if database:
        user.require(users.READ, database)
    databases = [database] if database else [each for each in snapshot.databases() if user.may(users.READ, each)]
    return history.find_readouts(engine.home.paths, snapshot, databases, experiment)
