"""A new home is for its owner alone, unless its folder was made for a group. Its folders' modes guard all within."""

import stat
from contextlib import suppress
from pathlib import Path

from shoal.editlog import disk
from shoal.recovery.paths import HomePaths


def private_mode(folder: Path) -> int:
    """A folder was made for a group if it hands its group on, or gives that group more than it gives everyone."""
    mode = folder.stat().st_mode
    is_for_group = mode & stat.S_ISGID or (mode >> 3) & ~mode & stat.S_IRWXO
    return stat.S_IRWXU | (mode & (stat.S_ISGID | stat.S_IRWXG) if is_for_group else 0)


def restrict(folder: Path, mode: int) -> None:
    with suppress(PermissionError):  # it is another user's, or on a file system without modes
        folder.chmod(mode)


def make_root(root: Path) -> None:
    """Creates a home's folder. A umask of 002 is no sign that it is meant for a group, but an inherited group is."""
    if not root.is_dir():
        disk.make_folder(root)
        restrict(root, private_mode(root) if root.stat().st_mode & stat.S_ISGID else stat.S_IRWXU)


def keep_private(paths: HomePaths) -> int:
    """Returns the mode of the home's folders. A root with other things in it, as a project's has, is left alone."""
    mode = private_mode(paths.root)
    if not any(paths.root.iterdir()):
        restrict(paths.root, mode)
    disk.make_folder(paths.data)
    restrict(paths.data, mode)
    return mode


def make_private_folder(paths: HomePaths, folder: Path) -> None:
    """For those of a home's folders that may be deleted at any time."""
    with suppress(OSError):
        folder.mkdir()
        restrict(folder, stat.S_IMODE(paths.meta.stat().st_mode))
