"""What the names of columns and metrics suggest. A name may save typing, or cause a question; it decides no more."""

import re
from enum import Enum, auto
from itertools import pairwise

from shoal.types.identifiers import squash


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Whole names, as `squash` spells them.
_GROUPS = _set("""
    group grp variant variation arm abgroup testgroup experimentgroup experimentvariant variantid variantname
    variantkey variationid variationname variationkey featureflagresponse expvariantstring
""")
_EXPERIMENTS = _set("""
    experiment experimentid experimentname experimentkey exp expid expname flagkey featureflag featureflagkey
    experimentflagkey
""")
_EVENT_NAMES = _set("event eventname eventtype")
_EVENT_IDS = _set("eventid messageid insertid uuid orderid transactionid purchaseid paymentid")
_HEAD_COUNTS = _set("visitors uniquevisitors users uniqueusers participants samplesize traffic")
_EXPOSURES = _set("""
    exposure exposed experimentexposure experimentviewed viewedexperiment featureflagcalled experienceimpression
    assigned assignment enrolled bucketed experimentassigned experimentstarted
""")
_USER_ID = re.compile(
    r"(user|visitor|customer|client|member|account|player|person|student|device|anonymous|distinct|amplitude)"
    r"(pseudo)?(id|key|uuid)|u?id|user|visitor|customer"
)

# Words within a name.
_CODES = _set("id ids uid uuid guid userid key index idx unnamed no nr zip zipcode postcode phone code")
_CALENDAR = _set("year month week weekday day hour")
_TIMES = _set("dt date datetime time timestamp ts ds day at on when")
_NEUTRAL = _TIMES | _set("event created utc local hour ms micros millis unix epoch")
_ASSIGNING = re.compile(r"(assign|expos|enrol|join|enter|entry|alloc|bucket|randomi|trigger).*")
_OF_A_PERSON = re.compile(r"last|latest|birth.*|dob|born|updated?|modified|expir.*")
_OF_SIGNING_UP = re.compile(r"sign(ed)?(up)?|regist.*|install.*")
_OF_AN_ACT = re.compile(
    r"(purchas|order|pa(id|y)|bought|conver|churn|cancel|subscri|click|log(ged)?in|clos|refund).*|end(ed)?"
)
_OF_DELIVERY = _set("""
    received sent upload processed loaded inserted ingested original client server uuid previous touch creation created
""")
_HARM = re.compile(
    r".*(error|crash|refund|latenc|churn|unsubscri|complain|timeout|chargeback|fraud|uninstall|exception).*"
    r"|(fail|bounce|cancel|abandon|defect|spam).*|errs?|[45]xx|costs?|bugs?|delays?|lag|loss(es)?|lost|ttfb|lcp|downtime|pageload"
    r"|(load|response|wait)(time|ms)|timeto|returns|tickets?|optouts?|dropoffs?|exitrate|defaulted|cp[acm]"
)
_BENEFIT = _set("revenue profit margin gmv sales income roi roas retention retained")
_AGAINST = _set("free no non not without net savings saved sold fixed resolved recovered")


class TimeKind(Enum):
    NEUTRAL = auto()  # date, event_time
    ASSIGNMENT = auto()  # exposed_at
    SIGN_UP = auto()  # signup_date: of assignment only in an experiment on new users, and not of an event
    PERSON = auto()  # last_seen: neither of assignment nor of an event
    ACT = auto()  # purchase_date: of an event, but not of assignment
    UNKNOWN = auto()


def words(name: str) -> list[str]:
    """Splits a name into words, so that `userId`, `user_id` and `User ID` have the same ones."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def last_key(name: str) -> str:
    """Returns the last part of a field's name, such as variant in properties.variant."""
    return squash(name.rpartition(".")[2])


def is_group(name: str) -> bool:
    return last_key(name) in _GROUPS


def is_flag_response(name: str) -> bool:
    return last_key(name) == "featureflagresponse"


def is_experiment(name: str) -> bool:
    return last_key(name) in _EXPERIMENTS


def is_event_name(name: str) -> bool:
    return squash(name) in _EVENT_NAMES


def is_event_id(name: str) -> bool:
    return squash(name) in _EVENT_IDS


def is_head_count(name: str) -> bool:
    return squash(name) in _HEAD_COUNTS


def is_exposure(event: str) -> bool:
    return squash(event) in _EXPOSURES


def is_user_id(name: str) -> bool:
    return bool(_USER_ID.fullmatch(squash(name)))


def is_code(name: str) -> bool:
    """Whether a column's numbers name things, so that their sum means nothing.

    `column1` is an index that was saved without a name.
    """
    own = words(name)
    if own == ["no"]:  # A column named no is the opposite of yes, and not a number.
        return False
    return is_user_id(name) or name == "column1" or bool(own and (own[-1] in _CODES or own[0] in ("id", "unnamed")))


def is_of_calendar(name: str) -> bool:
    own = words(name)
    return squash(name) in _CALENDAR or own[-1:] == ["date"]


def is_time(name: str) -> bool:
    own = words(name)
    return bool(own) and (own[-1] in _TIMES or "timestamp" in own)


def is_of_delivery(name: str) -> bool:
    """Whether a column says when a tracker heard of an event, and not when it happened."""
    return not _OF_DELIVERY.isdisjoint(words(name))


def time_kind(name: str) -> TimeKind:
    own = words(name)
    for kind, pattern in (
        (TimeKind.PERSON, _OF_A_PERSON),
        (TimeKind.ASSIGNMENT, _ASSIGNING),
        (TimeKind.SIGN_UP, _OF_SIGNING_UP),
        (TimeKind.ACT, _OF_AN_ACT),
    ):
        if any(map(pattern.fullmatch, own)):
            return kind
    return TimeKind.NEUTRAL if _NEUTRAL.issuperset(own) else TimeKind.UNKNOWN


def harmful_word(text: str) -> str | None:
    own = words(text)
    pairs = map(" ".join, pairwise(own))
    return next((each for each in (*own, *pairs) if _HARM.fullmatch(each.replace(" ", ""))), None)


def turns_harm_around(name: str) -> bool:
    """Whether the name makes a good thing of a bad one, as crash_free and bugs_fixed do."""
    return harmful_word(name) is not None and not _AGAINST.isdisjoint(words(name))


def means_benefit(name: str) -> bool:
    return not _BENEFIT.isdisjoint(words(name))
