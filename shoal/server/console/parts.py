"""What the console's pages are made of. shoal/pages/templates/console.html draws them."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlencode

from shoal.auth.users import ADMIN, User
from shoal.engine import Engine
from shoal.pages.render import Link
from shoal.server.service import Service

PAGE_ROW_COUNT = 100


class Visit(NamedTuple):
    """One request for a page."""

    service: Service
    engine: Engine
    user: User
    path: str
    query: Mapping[str, str]

    def if_no_work(self, words: str) -> str:
        """What an empty list of loads or queries says."""
        return words if self.user.may(ADMIN) else "You see only your own, since you last lost a grant. There are none."


class Tag(NamedTuple):
    """A state, in the colour of its tone."""

    text: str
    tone: str


class Bar(NamedTuple):
    share: float


class Figure(NamedTuple):
    """Text that is aligned as numbers are, and never broken."""

    text: str


Cell: TypeAlias = str | int | float | Link | Tag | Bar | Figure | None


class Column(NamedTuple):
    """Its functions take one item of a list."""

    title: str
    value: Callable[[Any], Any]  # what it is sorted by
    show: Callable[[Any], Cell] | None = None  # what is shown, if not the value
    is_searched: bool = False
    is_number: bool = False
    is_long: bool = False


class Heading(NamedTuple):
    column: Column
    url: str | None  # that sorts by it
    order: str | None  # "ascending" or "descending", if the list is sorted by it


class Listing(NamedTuple):
    title: str
    headings: Sequence[Heading]
    rows: Sequence[Sequence[Cell]]
    note: str  # how many there are, or what to do if there are none
    search: str | None = None  # None if it cannot be searched
    kept: Sequence[tuple[str, str]] = ()  # the parameters that a search keeps
    pages: Sequence[Link] = ()


class Facts(NamedTuple):
    title: str
    facts: Mapping[str, Cell]


class Text(NamedTuple):
    """Text whose lines and indentation are kept."""

    title: str
    text: str


class Note(NamedTuple):
    text: str
    is_warning: bool = False
    link: Link | None = None


class Rendered(NamedTuple):
    """HTML that another template has made, and has escaped."""

    html: str


class QueryBox(NamedTuple):
    sql: str
    database: str
    databases: Sequence[str]
    token: str


class Grid(NamedTuple):
    """The rows of a query, which keep their columns at any width."""

    names: Sequence[str]
    are_numbers: Sequence[bool]
    rows: Sequence[Sequence[str | None]]


Part: TypeAlias = Listing | Facts | Text | Note | Rendered | QueryBox | Grid


class Page(NamedTuple):
    title: str
    parts: Sequence[Part]


def link(text: str, path: str, **query: object) -> Link:
    return Link(text, f"{path}?{urlencode(query)}")


def moment(time_us: int) -> Figure:
    return Figure(f"{datetime.fromtimestamp(time_us / 1e6, UTC):%Y-%m-%d %H:%M:%S}")


def duration(ms: float) -> Figure:
    return Figure(f"{ms:.1f} ms" if ms < 1000 else f"{ms / 1000:,.2f} s")


def _cells(columns: Sequence[Column], items: Sequence[Any]) -> list[list[Cell]]:
    return [[(column.show or column.value)(item) for column in columns] for item in items]


def short_list(title: str, columns: Sequence[Column], items: Sequence[Any], if_empty: str = "None.") -> Listing:
    return Listing(
        title, [Heading(each, None, None) for each in columns], _cells(columns, items), "" if items else if_empty
    )


def _matches(columns: Sequence[Column], item: Any, words: Sequence[str]) -> bool:
    text = " ".join(str(column.value(item) or "") for column in columns if column.is_searched).casefold()
    return all(word in text for word in words)


def long_list(visit: Visit, title: str, columns: Sequence[Column], items: Sequence[Any], if_empty: str) -> Listing:
    """A page's one list that can be searched, sorted and paged. Only the rows that are shown get all their cells."""
    query = {name: value for name, value in visit.query.items() if name != "page"}
    search, sort = query.get("q", "")[:200], query.get("sort", "")
    found = list(items)
    if words := search.casefold().split():
        found = [item for item in found if _matches(columns, item, words)]
    sorted_by = next((column for column in columns if column.title == sort.removeprefix("-")), None)
    if sorted_by is not None:
        keyed = [(sorted_by.value(item), item) for item in found]
        known = sorted(
            (each for each in keyed if each[0] is not None), key=lambda each: each[0], reverse=sort[0] == "-"
        )
        found = [item for _, item in known] + [item for key, item in keyed if key is None]

    def url(**changes: object) -> str:
        return f"{visit.path}?{urlencode(query | changes)}"

    def heading(column: Column) -> Heading:
        """Numbers are first sorted with the largest on top."""
        is_descending = sort[0] != "-" if column is sorted_by else column.is_number
        order = None if column is not sorted_by else ("descending" if sort[0] == "-" else "ascending")
        return Heading(column, url(sort=f"-{column.title}" if is_descending else column.title), order)

    last = max(-(-len(found) // PAGE_ROW_COUNT), 1)
    asked = visit.query.get("page", "")
    number = min(max(int(asked), 1), last) if asked.isdecimal() and len(asked) < 10 else 1
    first = (number - 1) * PAGE_ROW_COUNT
    shown = found[first : first + PAGE_ROW_COUNT]
    steps = {"First": 1, "Previous": number - 1, "Next": number + 1, "Last": last}
    note = f"{first + 1:,} to {first + len(shown):,} of {len(found):,}"
    if not found:
        note = "Nothing matches that search." if items else if_empty
    return Listing(
        title=title,
        headings=list(map(heading, columns)),
        rows=_cells(columns, shown),
        note=note,
        search=search if items else None,
        kept=[(name, value) for name, value in query.items() if name != "q"],
        pages=[Link(text, url(page=page)) for text, page in steps.items() if 1 <= page <= last and page != number],
    )
