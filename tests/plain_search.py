"""MATCH and BM25 in plain Python, for the parser english. The tests compare searches with these."""

import math
import re
from itertools import permutations


def words(text):
    return re.findall("[a-z0-9]+", text.lower()) if text else []


def _fits(operator, wanted, at, word):
    is_first, is_last = at == 0, at == len(wanted) - 1
    if operator == "PHRASE_EDGE" and is_first:
        return wanted[at] in word if is_last else word.endswith(wanted[at])
    return word.startswith(wanted[at]) if is_last and operator != "PHRASE" else word == wanted[at]


def phrase_count(operator, query, text):
    """At how many words of the text a match begins."""
    slop = re.search(r" ~(\d+)(\+?)$", query) if operator == "PHRASE" else None
    wanted, own = words(query[: slop.start()] if slop else query), words(text)
    extra, is_ordered = (int(slop[1]), slop[2] or slop[1] == "0") if slop else (0, True)
    starts = {
        min(places)
        for places in permutations(range(len(own)), len(wanted))
        if wanted
        and max(places) - min(places) < len(wanted) + extra
        and (not is_ordered or list(places) == sorted(places))
        and all(_fits(operator, wanted, at, own[place]) for at, place in enumerate(places))
    }
    return len(starts)


def matches(operator, query, text):
    if text is None:
        return None
    if operator == "REGEXP":
        return any(re.search(query, word) for word in words(text))
    if operator in ("ANY", "ALL"):
        found = [word in words(text) for word in words(query)]
        return any(found) and (operator == "ANY" or all(found))
    return phrase_count(operator, query, text) > 0


def scorer(operator, query, texts):
    """Returns the function that scores one of these texts, which are all that the table has."""
    every = [words(text) for text in texts]
    mean_length = sum(map(len, every)) / max(len(every), 1)

    def idf(fits):
        count = sum(any(map(fits, own)) for own in every)
        return math.log(1 + (len(every) - count + 0.5) / (count + 0.5))

    def saturated(frequency, text):
        return frequency * 2.2 / (frequency + 1.2 * (0.25 + 0.75 * len(words(text)) / mean_length))

    wanted = words(re.sub(r" ~\d+\+?$", "", query) if operator == "PHRASE" else query)
    if operator in ("ANY", "ALL"):
        weights = {word: idf(word.__eq__) for word in wanted}
    else:
        total = sum(idf(lambda word, at=at: _fits(operator, wanted, at, word)) for at in range(len(wanted)))

    def score(text):
        if operator == "REGEXP" or not matches(operator, query, text):
            return 0.0
        if operator in ("ANY", "ALL"):
            return sum(weight * saturated(words(text).count(word), text) for word, weight in weights.items())
        return total * saturated(phrase_count(operator, query, text), text)

    return score
