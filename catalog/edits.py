"""Every change to the catalog, as a value. An edit carries its own ids, and names what it assumed.

One log record holds a time and one or more edits, which take effect together or not at all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shoal.catalog.column_type import ColumnType
from shoal.catalog.sources import Source, Span
from shoal.editlog import record


class StartIncarnation(NamedTuple):
    """Begins a home, and each life of it after a restore or salvage. New file names carry the random number."""

    incarnation: int


class ReserveIds(NamedTuple):
    next_id: int


class CreateDatabase(NamedTuple):
    id: int
    name: str


class RenameDatabase(NamedTuple):
    id: int
    name: str


class DropDatabase(NamedTuple):
    id: int


class CreateGroup(NamedTuple):
    id: int
    database_id: int
    name: str
    key_type_names: tuple[str, ...]
    buckets: int

    @classmethod
    def of(
        cls, group_id: int, database_id: int, name: str, key_types: Sequence[ColumnType], buckets: int
    ) -> "CreateGroup":
        return cls(group_id, database_id, name, tuple(map(str, key_types)), buckets)


class CreateTable(NamedTuple):
    id: int
    database_id: int
    name: str
    schema: bytes
    buckets: int
    group_id: int


class RenameTable(NamedTuple):
    id: int
    name: str


class DropTable(NamedTuple):
    id: int


class RecoverTable(NamedTuple):
    id: int
    database_id: int
    name: str


class AddPartitions(NamedTuple):
    """Partition i takes the id `first_id + i * (buckets + 1)`, and its tablets the ids after that."""

    table_id: int
    first_id: int
    buckets: int
    ranges: tuple[tuple[int, int], ...]  # (lower, upper), ascending; the upper bound is excluded
    details: tuple[bytes, ...] = ()  # for each, if any: what an engine wants kept, such as a name
    is_temporary: bool = False  # they take loads but no part in the table, until `RecoverPartition`


class DropPartition(NamedTuple):
    table_id: int
    id: int
    upper: int


class RecoverPartition(NamedTuple):
    table_id: int
    id: int


class Purge(NamedTuple):
    """Forgets a dropped table or partition for good. Its files become garbage."""

    table_id: int
    id: int


class AlterTable(NamedTuple):
    id: int
    old_schema_id: int
    schema: bytes
    buckets: int  # of partitions to come
    group_id: int
    stops_loads: bool  # those that were planned before would be wrong now


class RenameGroup(NamedTuple):
    id: int
    name: str


class DescribePartition(NamedTuple):
    id: int
    detail: bytes


class ClearPartition(NamedTuple):
    """Removes whatever rows it has by then."""

    table_id: int
    id: int
    upper: int


class RecyclePartition(NamedTuple):
    """Empties a partition. Its rows become a dropped partition of the same range, which can be recovered."""

    table_id: int
    id: int
    upper: int
    dropped_id: int  # followed by ids for its tablets
    version: int  # the rows of later loads are not kept, as the same commit adds them again


class DropTemporary(NamedTuple):
    """Makes a temporary partition a dropped one, in place of another whose rows were written into it."""

    table_id: int
    id: int
    dropped_ms: int


class ReplaceSchema(NamedTuple):
    """Changes what a schema says of a table, but not its rows or its layout. It also reaches a dropped table."""

    id: int
    old_schema_id: int
    schema: bytes


class ExpectPartitions(NamedTuple):
    """Changes nothing, and refuses its commit if loads or other edits have come in between."""

    table_id: int
    versions: tuple[tuple[int, int, int], ...]  # of some: each one's upper bound, id and version
    id_sum: int | None  # of all, if none may have come or gone


class SetCounter(NamedTuple):
    """The next value of a table's AUTO_INCREMENT column."""

    table_id: int
    value: int


class Place(NamedTuple):
    owner_id: int  # a colocate group, or a table outside any
    backends: bytes  # a little-endian uint32 for each bucket


class Rowset(NamedTuple):
    """What one load wrote to one partition: a file, and an entry for each tablet that got rows."""

    id: int
    partition_id: int
    partition_upper: int
    rows: int
    buckets: bytes  # the entries' keys: big-endian uint16, ascending
    entries: bytes  # the entries' values
    file_bytes: int = 0  # 0 if the rows are not in a file under the home's data/
    tail_bytes: int = 0  # of the file, after the last tablet
    tail_checksum: int = 0
    dictionary_length: int = 0  # every slot in the file was among this many


class RowsetRef(NamedTuple):
    partition_id: int
    last_version: int
    id: int


class Label(NamedTuple):
    name: str
    content: int  # a 64-bit digest, which tells a retry from another load under the same name
    rows: int


class NoteSources(NamedTuple):
    """Adds or replaces what a table remembers of some files and frames."""

    table_id: int
    sources: tuple[Source, ...]
    samples: tuple[tuple[int, bytes], ...] = ()  # by source id: the hashes of some of its rows
    spans: tuple[Span, ...] = ()
    is_ordered: bool = False  # the sources that its load took rows from get the table's version sum


class VacateSpans(NamedTuple):
    """The sources' rows within these ranges have left the table."""

    table_id: int
    ranges: tuple[tuple[int, int, int], ...]  # ascending: lower, upper, and the dropped partition that has the rows
    fate: int
    through_position: int  # the rows of later loads stay


class MoveSpans(NamedTuple):
    """The rows of a dropped partition are now another's. With 0, they are back in the table."""

    table_id: int
    old_holder_id: int
    new_holder_id: int


class ForgetFrames(NamedTuple):
    table_id: int
    before_id: int


class PartialInput(NamedTuple):
    """What a prepared partial update was given. If its table changes, its rows have to be made again from this."""

    file: Rowset
    zone: str
    may_add_keys: bool
    version_sum: int = 0  # the table's, once it is prepared


class CommitLoad(NamedTuple):
    """Checks the label and publishes the rows in one step, which is what makes a load exactly-once."""

    transaction_id: int
    table_id: int
    schema_version: int
    labels: tuple[Label, ...]  # the load's own, then any that stand for parts of it
    rowsets: tuple[Rowset, ...]
    replaces: tuple[RowsetRef, ...] = ()
    task_key: str = ""  # shared by rival attempts at one piece of work, of which one commits
    view_rowsets: tuple[tuple[int, Rowset], ...] = ()  # by view id; one without entries says that no row was for it
    sources: NoteSources | None = None
    partial: PartialInput | None = None

    @property
    def files(self) -> list[tuple[int, Rowset]]:
        """Each with its owner's id."""
        own = (*self.rowsets, self.partial.file) if self.partial else self.rowsets
        return [*((self.table_id, each) for each in own), *self.view_rowsets]


class PrepareLoad(NamedTuple):
    load: CommitLoad
    until_ms: int
    is_again: bool = False  # It takes the place of the files that the same transaction was prepared with.


class CommitPrepared(NamedTuple):
    transaction_id: int


class AbortPrepared(NamedTuple):
    transaction_id: int


class AppendDictionary(NamedTuple):
    group_id: int
    expected_length: int  # a compare-and-set: the new keys' slots were counted from here
    segment: Rowset


class Compact(NamedTuple):
    """Replaces neighbouring rowsets of a partition, or segments of a dictionary, with one that has the same rows."""

    table_id: int  # or a group's id
    inputs: tuple[RowsetRef, ...]
    output: Rowset  # without entries if no row is left
    merged_rows: int = 0  # that were folded into others with the same key, or were dead


class ReplaceRowset(NamedTuple):
    """Another file for the same versions, to mend or erase rows. It also reaches dropped tables and partitions."""

    table_id: int
    old: tuple[RowsetRef, ...]  # neighbours in one partition, oldest first
    output: Rowset  # without entries if no row is left
    keeps_views: bool  # they would have the same rows


class BuildView(NamedTuple):
    """Gives a view one rowset for these versions of a partition, in place of any that it has."""

    table_id: int
    view_id: int
    output: Rowset
    versions: tuple[int, int]  # both are included
    source_id: int  # the table, or for a compaction the view itself
    sources: tuple[RowsetRef, ...]


class ExpectRowsets(NamedTuple):
    """Changes nothing, and refuses its commit if a partition's rowsets up to a version, or its marks, have changed."""

    table_id: int
    partition_id: int
    through_version: int
    digest: int


class MarkDead(NamedTuple):
    """Gives a partition one file of dead rows' bitmaps for these versions, in place of those that it has for them."""

    table_id: int
    output: Rowset  # Without entries, it says that no row has died. Without an id too, it only removes the others.
    versions: tuple[int, int]  # both are included


class DeleteRows(NamedTuple):
    """Marks rows of a DUPLICATE table as dead, which makes a new version of their partition."""

    table_id: int
    output: Rowset  # the file of bitmaps
    targets: tuple[RowsetRef, ...]
    counts: tuple[tuple[int, int, int], ...]  # a rowset's id, a bucket, and how many of its rows go


class PutFeed(NamedTuple):
    """Creates or changes a feed. Loads that were planned under its old definition can no longer commit."""

    table_id: int
    id: int
    old_epoch: int  # 0 for a new one
    definition: bytes  # empty to forget it
    offsets: tuple[tuple[int, int], ...] | None = None  # if given, all of them: by partition, the next to be read


class AdvanceFeed(NamedTuple):
    """Goes with the rows of the messages that it passes. It is a compare-and-set, so each message is loaded once."""

    table_id: int
    id: int
    epoch: int
    offsets: tuple[tuple[int, int, int], ...]  # a partition, the offset that it was read from, and the next
    totals: tuple[int, ...]  # to add to the feed's


class ReplaceRegister(NamedTuple):
    register: int
    old_checksum: int
    content: bytes


class DiscardRowsets(NamedTuple):
    """A salvage gives up rowsets whose files are damaged. It moves those aside, so they do not become garbage."""

    table_id: int
    rowsets: tuple[RowsetRef, ...]


class ForgetLabels(NamedTuple):
    """Expiry goes through the labels in ranges of their hashes, so that no one edit takes long."""

    before_ms: int
    low: bytes
    high: bytes | None


class ForgetTransactions(NamedTuple):
    before_ms: int


class ForgetGarbage(NamedTuple):
    """The garbage files up to and including this one have been deleted."""

    position: int
    id: int


class ForgetFiles(NamedTuple):
    """These garbage files have been deleted out of turn, or are in a pack now, which ends by itself."""

    files: tuple[tuple[int, int], ...]  # each one's position and id


class CoolRowsets(NamedTuple):
    """The rowsets' files are in this cold store, and their local copies may go."""

    owner_id: int
    rowsets: tuple[RowsetRef, ...]
    store_id: int


class RewindLoads(NamedTuple):
    """Goes with a rollback. The table forgets its later loads, so that they can be made again."""

    table_id: int
    freed: bytes  # the keys of labels that are free again
    labels: tuple[bytes, bytes]  # Those that it had then, and lacks now: their keys, and their values.
    sources: tuple[bytes, bytes]  # All its rows of this relation and the next two, as they were then.
    samples: tuple[bytes, bytes]
    spans: tuple[bytes, bytes]


ObjectEdit = (
    CreateDatabase
    | RenameDatabase
    | DropDatabase
    | CreateGroup
    | CreateTable
    | RenameTable
    | DropTable
    | RecoverTable
    | AddPartitions
    | DropPartition
    | RecoverPartition
    | Purge
    | Place
    | AlterTable
    | RenameGroup
    | DescribePartition
    | ClearPartition
    | RecyclePartition
    | DropTemporary
    | ReplaceSchema
    | ExpectPartitions
    | SetCounter
    | ReplaceRegister
)
LoadEdit = (
    CommitLoad
    | PrepareLoad
    | CommitPrepared
    | AbortPrepared
    | AppendDictionary
    | Compact
    | DiscardRowsets
    | BuildView
    | ReplaceRowset
    | NoteSources
    | VacateSpans
    | MoveSpans
    | CoolRowsets
    | RewindLoads
    | ExpectRowsets
    | MarkDead
    | DeleteRows
    | PutFeed
    | AdvanceFeed
)
UpkeepEdit = (
    StartIncarnation | ReserveIds | ForgetLabels | ForgetTransactions | ForgetGarbage | ForgetFrames | ForgetFiles
)
Edit = ObjectEdit | LoadEdit | UpkeepEdit

# Stored in logs: never change or reuse a number.
TAGS: dict[type[Edit], int] = {
    StartIncarnation: 1,
    ReserveIds: 2,
    CreateDatabase: 3,
    RenameDatabase: 4,
    DropDatabase: 5,
    CreateGroup: 6,
    CreateTable: 7,
    RenameTable: 8,
    DropTable: 9,
    RecoverTable: 10,
    AddPartitions: 11,
    DropPartition: 12,
    RecoverPartition: 13,
    Purge: 14,
    Place: 15,
    CommitLoad: 16,
    PrepareLoad: 17,
    CommitPrepared: 18,
    AbortPrepared: 19,
    AppendDictionary: 20,
    Compact: 21,
    ForgetLabels: 22,
    ForgetTransactions: 23,
    ForgetGarbage: 24,
    DiscardRowsets: 25,
    AlterTable: 26,
    RenameGroup: 27,
    DescribePartition: 28,
    ClearPartition: 29,
    ExpectPartitions: 30,
    SetCounter: 31,
    ReplaceRegister: 32,
    BuildView: 33,
    RecyclePartition: 34,
    DropTemporary: 35,
    ReplaceSchema: 36,
    ReplaceRowset: 37,
    NoteSources: 38,
    VacateSpans: 39,
    MoveSpans: 40,
    ForgetFrames: 41,
    ForgetFiles: 42,
    CoolRowsets: 43,
    RewindLoads: 44,
    ExpectRowsets: 45,
    MarkDead: 46,
    DeleteRows: 47,
    PutFeed: 48,
    AdvanceFeed: 49,
}


def _sources_from_fields(fields: Sequence[Any]) -> NoteSources:
    table_id, sources, samples, spans, is_ordered = fields
    return NoteSources(table_id, tuple(map(Source._make, sources)), samples, tuple(map(Span._make, spans)), is_ordered)


def load_from_fields(fields: Sequence[Any]) -> CommitLoad:
    transaction_id, table_id, schema_version, labels, rowsets, replaces, task_key, view_rowsets, sources, partial = (
        CommitLoad(*fields)
    )
    return CommitLoad(
        transaction_id,
        table_id,
        schema_version,
        tuple(map(Label._make, labels)),
        tuple(map(Rowset._make, rowsets)),
        tuple(map(RowsetRef._make, replaces)) if replaces else (),
        task_key,
        tuple((view_id, Rowset._make(each)) for view_id, each in view_rowsets) if view_rowsets else (),
        _sources_from_fields(sources) if sources else None,
        PartialInput(Rowset._make(partial[0]), *partial[1:]) if partial else None,
    )


_DECODERS: dict[int, Callable[[Any], Edit]] = {tag: kind._make for kind, tag in TAGS.items()} | {
    TAGS[CommitLoad]: load_from_fields,
    TAGS[NoteSources]: _sources_from_fields,
    TAGS[DiscardRowsets]: lambda fields: DiscardRowsets(fields[0], tuple(map(RowsetRef._make, fields[1]))),
    TAGS[PrepareLoad]: lambda fields: PrepareLoad(load_from_fields(fields[0]), *fields[1:]),
    TAGS[AppendDictionary]: lambda fields: AppendDictionary(fields[0], fields[1], Rowset._make(fields[2])),
    TAGS[Compact]: lambda fields: Compact(
        fields[0], tuple(map(RowsetRef._make, fields[1])), Rowset._make(fields[2]), *fields[3:]
    ),
    TAGS[BuildView]: lambda fields: BuildView(
        fields[0], fields[1], Rowset._make(fields[2]), fields[3], fields[4], tuple(map(RowsetRef._make, fields[5]))
    ),
    TAGS[ReplaceRowset]: lambda fields: ReplaceRowset(
        fields[0], tuple(map(RowsetRef._make, fields[1])), Rowset._make(fields[2]), fields[3]
    ),
    TAGS[CoolRowsets]: lambda fields: CoolRowsets(fields[0], tuple(map(RowsetRef._make, fields[1])), fields[2]),
    TAGS[MarkDead]: lambda fields: MarkDead(fields[0], Rowset._make(fields[1]), fields[2]),
    TAGS[DeleteRows]: lambda fields: DeleteRows(
        fields[0], Rowset._make(fields[1]), tuple(map(RowsetRef._make, fields[2])), fields[3]
    ),
    TAGS[AddPartitions]: lambda fields: AddPartitions(*fields),
}


def encode_commit(time_ms: int, edits: Sequence[Edit]) -> bytes:
    return record.encode((time_ms, [(TAGS[type(edit)], edit) for edit in edits]))


def decode_commit(payload: bytes) -> tuple[int, list[Edit]]:
    time_ms, tagged = record.decode(payload)
    return time_ms, [_DECODERS[tag](fields) for tag, fields in tagged]
