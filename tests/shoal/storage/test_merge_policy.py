import numpy as np

from shoal.storage.merge_policy import MAX_INPUT_BYTES, MIN_INPUT_COUNT, choose_inputs


def test_a_backlog_of_more_than_one_merge_leaves_no_small_files_behind():
    sizes = [MAX_INPUT_BYTES * 20] + [MAX_INPUT_BYTES // 16] * 100
    fields = [("id", np.int64), ("rows", np.uint64), ("file_bytes", np.uint64)]
    while len(chosen := choose_inputs(np.array([(at, each, each) for at, each in enumerate(sizes)], fields))):
        assert chosen["file_bytes"].sum() <= MAX_INPUT_BYTES
        sizes[chosen["id"][0] : chosen["id"][-1] + 1] = [int(chosen["rows"].sum())]
    assert sizes.count(MAX_INPUT_BYTES // 16) < MIN_INPUT_COUNT
