"""Keeps what can be kept of a damaged home. The only code that gives up committed data, and it deletes nothing."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path

from shoal.catalog import edits
from shoal.catalog.apply.rowsets import is_unique
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.state import State
from shoal.catalog.values import DEAD_BIT
from shoal.editlog import disk, failpoints
from shoal.editlog.errors import DamageError, InputError, LockedError, ShoalError, UnavailableError
from shoal.editlog.head import read_head
from shoal.editlog.lmdb_log import HEAD_FILE, LOG_FOLDER
from shoal.editlog.record import Record
from shoal.editlog.scavenge import scavenge_home_id, scavenge_records
from shoal.recovery.copies.new_home import copy_notes, write_incarnation
from shoal.recovery.files import check_file, orphan_files, stored_files
from shoal.recovery.images.image import read_manifest
from shoal.recovery.journal import copied_records, reached_position
from shoal.recovery.locks import WriterLock, pinned_positions
from shoal.recovery.past.history import format_time
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress, silent
from shoal.recovery.replication import is_copy, open_reader, read_marker
from shoal.recovery.startup import Tail, is_home, load_newest_image, replay, require_home
from shoal.recovery.store.folder import FolderStore
from shoal.recovery.store.table_files import FileId
from shoal.recovery.verify import verify_home

_MAX_LISTED_COUNT = 50


@dataclass
class SalvagePlan:
    damage: list[str]  # nothing is done if this is empty
    is_log_away: bool = False  # ZooKeeper did not answer, and may have more than the journal
    was_replicated: bool = False  # a salvaged home has its log on this machine
    kept_position: int = 0
    losses: list[str] = field(default_factory=list)
    dictionaries_to_rebuild: list[int] = field(default_factory=list)  # group ids; an engine rebuilds them from the rows
    original: str | None = None  # where the original went, once the plan has been carried out


def _home_id(paths: HomePaths) -> bytes:
    with suppress(DamageError):
        if marker := read_marker(paths):
            return marker.home_id
    for name in reversed(paths.images.list()):
        with suppress(DamageError):
            return read_manifest(paths.images, name).home_id
    with suppress(DamageError):
        return read_head(paths.meta / HEAD_FILE).home_id
    return scavenge_home_id(paths.meta / LOG_FOLDER) or b""


def _describe(payload: bytes) -> str:
    time_ms, commit = edits.decode_commit(payload)
    last = commit[-1].load if isinstance(commit[-1], edits.PrepareLoad) else commit[-1]
    if isinstance(last, edits.CommitLoad):
        return f"{format_time(time_ms)}, load {last.labels[0].name} of {last.labels[0].rows:,} rows"
    return f"{format_time(time_ms)}, {', '.join(type(edit).__name__ for edit in commit[:5])}"


def _records(paths: HomePaths, home_id: bytes) -> dict[int, bytes]:
    """Payloads by position. ZooKeeper is only read, and not at all for a copy."""
    if not paths.replicated.exists():
        return scavenge_records(paths.meta / LOG_FOLDER, home_id)
    payloads = {}
    with suppress(ShoalError):
        reader = open_reader(paths)
        for position, payload in reader.read(reader.first_position() - 1):
            payloads[position] = payload
    return payloads | copied_records(paths, home_id)


def _log_end(paths: HomePaths, home_id: bytes) -> int | None:
    """A position that the log is known to have reached."""
    ends = [reached_position(paths, home_id)]
    with suppress(DamageError):
        head = read_head(paths.meta / HEAD_FILE)
        ends.append(head.position if head.home_id == home_id else None)
    return max((each for each in ends if each is not None), default=None)


def _is_copy(paths: HomePaths) -> bool:
    with suppress(DamageError):
        marker = read_marker(paths)
        return marker is not None and is_copy(paths, marker)
    return False


def _begin_plan(paths: HomePaths) -> SalvagePlan:
    try:
        return SalvagePlan(verify_home(paths, read_data=False).problems, was_replicated=paths.replicated.exists())
    except UnavailableError as error:
        return SalvagePlan([str(error)], is_log_away=True, was_replicated=True)


def _best_state(paths: HomePaths, plan: SalvagePlan) -> State:
    """The newest whole image, and the records after it up to the first that is lost. Later ones may rest on that."""
    home_id, images = _home_id(paths), paths.images.list()
    state, _ = load_newest_image(paths.images, images, home_id)
    payloads = _records(paths, home_id)
    for position in takewhile(payloads.__contains__, count(state.position + 1)):
        draft = state.draft()
        try:
            replay(draft, [Record(position, payloads[position])], Tail())
        except DamageError:
            break
        state = draft
    if not state.position:
        raise DamageError(f"No image and no start of the log are left in {paths.meta}. Restore a backup instead.")
    last_known = max(state.position, *payloads, *map(int, images), 0)
    end = _log_end(paths, home_id)
    last_known = max(last_known, end or 0)
    if end is None or plan.is_log_away:
        plan.losses.append(f"Perhaps commits after position {last_known}: where the log ended is not known.")
    if last_known > state.position:
        plan.losses.append(f"The commits at positions {state.position + 1} to {last_known}.")
        readable = sorted(position for position in payloads if position > state.position)
        plan.losses += [f"Among them {at}: {_describe(payloads[at])}." for at in readable[:_MAX_LISTED_COUNT]]
    plan.kept_position = state.position
    return state


def _plan_repairs(
    paths: HomePaths, state: State, plan: SalvagePlan, progress: Progress
) -> tuple[list[edits.Edit], set[FileId]]:
    snapshot = Snapshot(state.freeze())
    damaged = set()
    aborted = set()
    discarded = defaultdict(list)
    for done, file in enumerate(stored_files(snapshot), 1):
        progress("Checking data files", done, None)
        try:
            check_file(paths.files, file)
        except DamageError as error:
            damaged.add(file.id)
            plan.damage.append(str(error))
            if state.group_row(file.id.owner_id):
                plan.dictionaries_to_rebuild = sorted({*plan.dictionaries_to_rebuild, file.id.owner_id})
            elif file.ref is not None:
                discarded[file.id.owner_id].append(file.ref)
                if state.table_row(file.id.owner_id):  # a view's rows are made again
                    table = snapshot.table_by_id(file.id.owner_id).name
                    plan.losses.append(f"{file.rows:,} rows of {table}, in {Path(file.id.key).name}.")
                elif file.id.owner_id & DEAD_BIT and not is_unique(state, file.id.owner_id & ~DEAD_BIT):
                    table = snapshot.table_by_id(file.id.owner_id & ~DEAD_BIT).name
                    plan.losses.append(f"The DELETEs from one partition of {table}, whose rows are back.")
            elif file.transaction_id is not None and file.transaction_id not in aborted:
                aborted.add(file.transaction_id)
                plan.losses.append(f"The prepared load {snapshot.transaction(file.transaction_id).label}.")
    # Giving up a table's rowsets takes their views' and bitmaps' files along, so those have to come first.
    owner_ids = sorted(discarded, key=lambda owner_id: (state.table_row(owner_id) is not None, owner_id))
    discards = (edits.DiscardRowsets(owner_id, tuple(discarded[owner_id])) for owner_id in owner_ids)
    return [*discards, *map(edits.AbortPrepared, sorted(aborted))], damaged | orphan_files(paths, snapshot)


def _carry_out(paths: HomePaths, state: State, repairs: list[edits.Edit], set_aside: set[FileId], now_ms: int) -> Path:
    original = HomePaths(paths.root / f"before-salvage-{now_ms}")
    temporary = disk.temporary_name(paths.salvaged_meta)
    for leftover in (temporary, paths.salvaged_meta):
        shutil.rmtree(leftover, ignore_errors=True)
    temporary.mkdir()
    shutil.copymode(paths.meta, temporary)
    copy_notes(FolderStore(paths.meta), temporary)
    write_incarnation(temporary, state, now_ms, repairs)
    disk.publish(temporary, paths.salvaged_meta)
    disk.make_folder(original.root)
    shutil.copymode(paths.meta, original.root)
    if _is_copy(paths):  # the original's frontends trust whoever has it
        paths.secret.unlink(missing_ok=True)
    disk.publish(paths.meta, original.meta)
    failpoints.reach("salvage.set_aside")
    disk.publish(paths.salvaged_meta, paths.meta)
    for file in set_aside:
        with suppress(FileNotFoundError):
            paths.files.move(file, original.files)
    return original.root


def salvage(
    paths: HomePaths, confirm: Callable[[SalvagePlan], bool], now_ms: int, progress: Progress = silent
) -> SalvagePlan:
    """Work out what would be lost, and go ahead only if `confirm` agrees."""
    if not paths.root.is_dir():
        require_home(paths)
    if paths.bucket:
        raise InputError(
            f"If {paths.root} does not open, restore it from {paths.bucket.url}. For damaged table files, "
            "`shoal meta move-to local`, and then salvage."
        )
    with WriterLock(paths), disk.writing(paths.root):
        if paths.salvaged_meta.exists() and not paths.meta.exists():
            disk.publish(paths.salvaged_meta, paths.meta)
        if not is_home(paths):
            raise InputError(f"{paths.root} is not a Shoal home. Check the path.")
        if _is_copy(paths) and paths.data.is_symlink():
            raise InputError(
                f"{paths.data} is a link, perhaps to the original's files. Put a copy of them in its place."
            )
        if pinned_positions(paths):
            raise LockedError(f"Another process is reading {paths.root}. End it, then salvage again.")
        plan = _begin_plan(paths)
        state = _best_state(paths, plan)
        repairs, set_aside = _plan_repairs(paths, state, plan, progress)
        if plan.damage and confirm(plan):
            plan.original = str(_carry_out(paths, state, repairs, set_aside, now_ms))
        return plan
