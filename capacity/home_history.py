"""A home's own history and memory profile, for a forecast."""

from shoal.capacity.history import SampleHistory
from shoal.capacity.profiles import Profile, shoal_profile
from shoal.recovery.home import Home
from shoal.recovery.size_history import measure_day, read_days


def home_history(home: Home) -> tuple[SampleHistory, Profile]:
    now = measure_day(home.snapshot(), home.now_ms())
    days = [day for day in read_days(home.paths) if day.time_ms < now.time_ms]
    profile = shoal_profile(now.array_bytes, max(now.tablets, 1), "this home's arrays, in their present proportions")
    return SampleHistory.of_days(f"The daily history of {home.paths.root}", [*days, now]), profile
