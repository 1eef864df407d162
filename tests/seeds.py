import pytest


def seeds(quick_count, count):
    """The first are for `make test`, and the others for `make drill`."""
    return [*range(quick_count), *(pytest.param(each, marks=pytest.mark.long) for each in range(quick_count, count))]
