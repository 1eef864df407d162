"""Stops sending to a backend that keeps failing, and tries it again later."""

MAX_FAILURE_COUNT = 3  # A backend rests after this many failures in a row.
FIRST_REST_SECONDS, _MAX_REST_SECONDS = 10.0, 300.0


class Breaker:
    def __init__(self) -> None:
        self.failure_count, self.last_error = 0, ""
        self._rests_until = 0.0

    def is_open(self, now: float) -> bool:
        return now < self._rests_until

    def note_success(self) -> None:
        self.failure_count, self.last_error, self._rests_until = 0, "", 0.0

    def note_failure(self, error: str, now: float) -> None:
        """A failed trial after a rest doubles the rest."""
        self.failure_count = self.failure_count + 1
        self.last_error = error
        if (excess := self.failure_count - MAX_FAILURE_COUNT) >= 0:
            self._rests_until = now + min(FIRST_REST_SECONDS * 2 ** min(excess, 10), _MAX_REST_SECONDS)
