"""What a table remembers of the files and frames that it has loaded, so that a rerun neither doubles nor skips.

A *source* is one file or frame. Its *spans* are the ranges of days or of partition values in which it had rows, and
each span's *fate* says whether those rows are still there. Every name here is a hash: no path and no row is stored.
"""

from enum import IntEnum
from typing import NamedTuple

FILE = 0  # the key that all files share, so that one scan finds them
TWIN = 1  # the key of files that were left out as copies of others; they have only a stamp, a digest and a content
ERASURE = 2  # the key of a mark without a file: people have been erased since the sources with lower ids were loaded
SAMPLE_COUNT = 16
NO_HOLDER = 1  # for rows that are in no partition, not even a dropped one
FOR_GOOD = 2**63 - 1  # as a time of loading, of a source that is never forgotten


class Source(NamedTuple):
    key: int  # one of those above, or for a frame its digest
    id: int
    name: int = 0  # of its path
    stamp: int = 0  # while the file system gives this for a file, the file is unchanged; 0 matches nothing
    inode: int = 0
    modified_ns: int = 0
    archive: int = 0  # the name of the zip that it was in
    folders: int = 0  # those on its path that are named key=value
    digest: int = 0  # of its bytes
    content: int = 0  # the sum of its rows' hashes
    rows: int = 0
    transaction_id: int = 0  # of the latest load that took rows from it
    loaded_ms: int = 0
    columns: int = 0  # the ids of those that `content` is over
    version_sum: int = 0  # the table's, just after that load, if the order of its loads matters


class Fate(IntEnum):
    PRESENT = 0
    EMPTIED = 1  # truncated, to be filled again
    DROPPED = 2  # by hand, either to be filled again or because they were old
    KEPT_OUT = 3  # expired, overwritten or deleted by what they held, so that no glob should bring them back


class Span(NamedTuple):
    source_id: int
    lower: int
    upper: int  # excluded
    fate: int = Fate.PRESENT
