"""The pages of the frontend itself: its checkpoints, and its room to grow."""

from datetime import UTC, datetime
from operator import itemgetter

from shoal.auth import users
from shoal.capacity.forecast import Forecast, make_forecast
from shoal.capacity.home_history import home_history
from shoal.capacity.machine import memory_limit_bytes
from shoal.capacity.units import format_bytes
from shoal.recovery.status import read_status
from shoal.server.console.parts import Column, Facts, Figure, Note, Page, Part, Tag, Visit, short_list


def checkpoints(visit: Visit) -> Page:
    visit.user.require(users.ADMIN)
    home = visit.engine.home
    status, frontends = read_status(home), visit.service.frontends()
    parts: list[Part] = [
        Note(
            f"This frontend started past a damaged image, from an older one and the log. Nothing was lost. {each}", True
        )
        for each in status["damaged_images"]
    ]
    log = Facts(
        "Log",
        {
            "this frontend": "standby" if home.read_only else "leader",
            "position": str(status["position"]),
            "records since the newest image": home.checkpoint_lag()[0],
            "first position kept": str(status["log_first_position"]),
            "size": format_bytes(status["log_bytes"]),
            "last error": Tag(error, "worse") if (error := status["checkpoint_error"]) else None,
        },
    )
    image_columns = [
        Column("written", lambda each: Figure(each["written"])),
        Column("position", lambda each: str(each["position"]), is_number=True),
        Column("size", lambda each: Figure(format_bytes(each["bytes"])), is_number=True),
    ]
    frontend_columns = [
        Column("frontend", lambda each: f"{each['Host']}:{each['HttpPort']}"),
        Column("role", lambda each: Figure("leader" if each["IsMaster"] == "true" else "standby")),
        Column("position when reported", lambda each: str(each["ReplayedJournalId"] or 0), is_number=True),
        Column("reported", lambda each: Figure(each["LastHeartbeat"])),
        Column("started", itemgetter("LastStartTime")),
    ]
    images = short_list(
        "Images", image_columns, status["images"], "There is none yet. One is written as the log grows."
    )
    return Page("Checkpoints", [*parts, log, images, short_list("Frontends", frontend_columns, frontends)])


def capacity(visit: Visit) -> Forecast:
    visit.user.require(users.ADMIN)
    history, profile = home_history(visit.engine.home)
    return make_forecast(history, profile, memory_limit_bytes(), datetime.now(UTC).date())
