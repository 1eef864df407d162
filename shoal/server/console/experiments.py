"""The pages of experiments: the newest readout of each, and any earlier one."""

from operator import attrgetter

from shoal.editlog.errors import NotFoundError
from shoal.experiments.report import history, html
from shoal.experiments.report.history import Readout
from shoal.experiments.report.site import urgency
from shoal.pages.render import Link
from shoal.server.console.parts import Column, Figure, Note, Page, Part, Rendered, Tag, Visit, link, long_list
from shoal.server.readouts import readable_readouts


def _link(text: str, readout: Readout, **query: int) -> Link:
    place = {"database": readout.database, "programme": readout.programme or ""}
    return link(text, "/experiment", **place, name=readout.experiment, **query)


def _decision(readout: Readout) -> Tag:
    return Tag(readout.decision or readout.status.capitalize(), readout.tone)


_COLUMNS = [
    Column("status", attrgetter("status"), lambda each: Figure(each.status), is_searched=True),
    Column("decision", lambda each: _decision(each).text, _decision, is_searched=True, is_long=True),
    Column("reason", attrgetter("reason"), is_searched=True, is_long=True),
    Column("users", attrgetter("users"), is_number=True),
    Column("made (UTC)", attrgetter("made_at"), lambda each: Figure(f"{each.made_at:%Y-%m-%d %H:%M}")),
]


def all_experiments(visit: Visit) -> Page:
    found = readable_readouts(visit.engine, visit.engine.home.snapshot(), visit.user, None, None)
    found.sort(key=lambda each: urgency(each.status, each.tone))
    columns = [
        Column("experiment", attrgetter("experiment"), lambda each: _link(each.experiment, each), True, is_long=True),
        Column("programme", attrgetter("programme"), is_searched=True),
        Column("database", attrgetter("database"), is_searched=True),
        *_COLUMNS,
    ]
    if_empty = "No database that you may read has readouts. `shoal ab --config FILE --server URL` keeps a programme's."
    return Page("Experiments", [long_list(visit, "", columns, found, if_empty)])


def one_experiment(visit: Visit) -> Page:
    name, run, snapshot = visit.query.get("name", ""), visit.query.get("run", ""), visit.engine.home.snapshot()
    found = readable_readouts(visit.engine, snapshot, visit.user, visit.query.get("database"), name)
    found = [each for each in found if visit.query.get("programme") in (None, each.programme or "")]
    shown = history.choose_readout(found, name, int(run[:18]) if run.isdecimal() else None, None)
    if "history" in visit.query:
        first = Column("run", attrgetter("run"), lambda each: _link(f"Run {each.run}", each, run=each.run), True)
        position = Column("catalog position", attrgetter("position"), lambda each: str(each.position), is_number=True)
        changed = history.redefined(found)
        settings = Column("settings", lambda each: "changed" if each in changed else None, is_searched=True)
        return Page(f"History of {name}", [long_list(visit, "", [first, *_COLUMNS, settings, position], found, "")])
    made = f"Run {shown.run} of {found[0].run}, made on {shown.made_at:%Y-%m-%d at %H:%M} UTC."
    parts: list[Part] = [Note(made, link=_link("See its history.", shown, history=1))]
    if shown != found[0]:
        parts.append(Note("There is a newer readout.", is_warning=True, link=_link("See it.", shown)))
    try:
        parts.append(
            Rendered(html.render_content(history.read_result(visit.engine.home.paths, snapshot, shown).parts()))
        )
    except NotFoundError as error:
        parts.append(Note(str(error), is_warning=True))
    return Page(f"Experiment {name}", parts)
