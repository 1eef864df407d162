"""The libraries of the extra `search`. Without one, the indexes that need it are neither written nor read."""

from functools import cache
from importlib.util import find_spec

from shoal.editlog.errors import InputError

CHINESE_LIBRARY, VECTOR_LIBRARY = "rjieba", "faiss"


@cache
def is_installed(library: str) -> bool:
    return find_spec(library) is not None


def require(library: str, what: str) -> None:
    if not is_installed(library):
        raise InputError(f"{what} needs the extra search. Install it with: pip install 'shoal[search]'")
