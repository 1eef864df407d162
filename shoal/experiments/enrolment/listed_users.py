"""A bucket's rows of --users: who is listed, and what is known of them."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.enrolment.assignments import Sieve, read_rows, reading_of
from shoal.experiments.enrolment.row_selection import Coded, Keyed
from shoal.experiments.planning.plan import ExperimentFragment
from shoal.experiments.spec.metrics import Attribute
from shoal.native.working_arrays import Floats, Ints, Mask
from shoal.storage.order.run_store import RunStore


class ListedUsers(NamedTuple):
    """What is known of each user, indexed by slot. Of a user's several values, the smallest is kept."""

    is_listed: NDArray[np.bool_]
    splits: dict[Attribute, Coded]
    covariates: dict[Attribute, Floats]
    clusters: Keyed | None = None


def marked(slots: Ints, slot_count: int) -> Mask:
    """Is indexed by slot. An extra entry at the end takes the -1 of NULL ids."""
    is_marked = np.zeros(slot_count + 1, np.bool_)
    is_marked[slots] = True
    return is_marked


def read_users(fragment: ExperimentFragment, store: RunStore, is_assigned: Mask, tally: Counter[str]) -> ListedUsers:
    plan = fragment.plan
    splits, covariates = ([each for each in given if each.is_of_users] for given in (plan.splits, plan.covariates))
    cluster = [each.column for each in plan.cluster if each.is_of_users]
    reading = reading_of(
        [*cluster, *(each.column for each in splits)], (each.column for each in covariates), plan.users_where
    )
    rows, _ = read_rows(store, fragment.users, reading, fragment.slot_count)
    slots = rows.slots()
    sieve = Sieve(rows.row_count, tally)
    sieve.drop_null_ids(slots)
    sieve.require(rows, plan.users_where)
    sieve.drop("unassigned_user", ~is_assigned[slots])
    listed = slots[sieve.kept]
    users = ListedUsers(marked(listed, fragment.slot_count), {}, {})
    tally.update(used=int(users.is_listed.sum()), repeated=len(listed) - int(users.is_listed.sum()))
    for split in splits:
        codes, names = rows.labels(split.column)
        users.splits[split] = Coded(np.full(len(is_assigned), len(names) - 1, codes.dtype), names)
        np.minimum.at(users.splits[split].codes, listed, codes[sieve.kept])
    for covariate in covariates:
        users.covariates[covariate] = np.full(len(is_assigned), np.nan)
        np.fmin.at(users.covariates[covariate], listed, rows.floats(covariate.column)[sieve.kept])
    if cluster:
        codes, keys = rows.keyed(cluster)
        by_slot = np.full(len(is_assigned), len(keys), np.int32)
        np.minimum.at(by_slot, listed, codes[sieve.kept])
        return users._replace(clusters=Keyed(by_slot, keys))
    return users
