"""Packs occurrences into blocks of bits, and unpacks them.

A block has a fixed number of occurrences, whichever terms they are of. Each is the step from the row before and a
position, at the least widths that suit the whole block. Steps wrap around, so that the next term can start over.
"""

import numpy as np
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.native.working_arrays import Longs
from shoal.search.masks import POSITION_BITS

Words = NDArray[np.uint64]

BLOCK_LENGTH = 4096
# The columns of a table of blocks. The first three say where a block is stored, as a `Part` does.
OFFSET, SIZE_BYTES, CHECKSUM, FIRST_ROW, LEAST_ROW, GREATEST_ROW, STEP_WIDTH, POSITION_WIDTH = FIELDS = range(8)
_POSITION_MASK = (1 << POSITION_BITS) - 1


@kernel(inline="always")
def _width(value: int) -> int:
    width = 0
    while value >> width:
        width += 1
    return width


@kernel()
def measure(occurrences: Longs, row_mask: int, blocks: Longs) -> None:
    """Fills in all but the checksums. Offsets count from the first block."""
    offset = 0
    for at, block in enumerate(blocks):
        own = occurrences[at * BLOCK_LENGTH : (at + 1) * BLOCK_LENGTH]
        last = least = greatest = own[0] >> POSITION_BITS
        steps = positions = 0
        for each in own:
            row = each >> POSITION_BITS
            steps |= row - last & row_mask
            positions |= each & _POSITION_MASK
            last, least, greatest = row, min(least, row), max(greatest, row)
        block[FIRST_ROW], block[LEAST_ROW], block[GREATEST_ROW] = own[0] >> POSITION_BITS, least, greatest
        block[STEP_WIDTH], block[POSITION_WIDTH] = _width(steps), _width(positions)
        # A value is read from two words, so there is always a spare one.
        block[OFFSET], block[SIZE_BYTES] = offset, 8 * (len(own) * (_width(steps) + _width(positions)) // 64 + 2)
        offset += block[SIZE_BYTES]


@kernel()
def pack(occurrences: Longs, row_mask: int, blocks: Longs, words: Words) -> None:
    for at, block in enumerate(blocks):
        last, bit = block[FIRST_ROW], 8 * block[OFFSET]
        for each in occurrences[at * BLOCK_LENGTH : (at + 1) * BLOCK_LENGTH]:
            row = each >> POSITION_BITS
            value = np.uint64((row - last & row_mask) << block[POSITION_WIDTH] | each & _POSITION_MASK)
            word, shift = np.uint64(bit >> 6), np.uint64(bit & 63)
            words[word] |= value << shift
            words[word + np.uint64(1)] |= value >> np.uint64(1) >> np.uint64(63) - shift
            last, bit = row, bit + block[STEP_WIDTH] + block[POSITION_WIDTH]


@kernel()
def find_blocks(ranges: Longs, blocks: Longs, first_row: int, stop_row: int, wanted: Longs) -> int:
    """Lists those that have some of these ranges of occurrences, and may have some of these rows."""
    count = unseen = 0
    for start, stop in ranges:
        for block in range(max(start // BLOCK_LENGTH, unseen), (stop - 1) // BLOCK_LENGTH + 1):
            if blocks[block, GREATEST_ROW] >= first_row and blocks[block, LEAST_ROW] < stop_row:
                wanted[count] = block
                count += 1
            unseen = block + 1
    return count


@kernel()
def unpack(
    words: Words,
    wanted: Longs,
    blocks: Longs,
    row_mask: int,
    ranges: Longs,
    first_row: int,
    stop_row: int,
    found: Longs,
) -> int:
    """`words` has the wanted blocks. Keeps the ranges' occurrences in these rows, counted from the first."""
    decoded = np.empty(BLOCK_LENGTH, np.int64)
    starts, stops, count, first_word, pending = ranges[:, 0], ranges[:, 1], 0, 0, 0
    row_count = np.uint64(stop_row - first_row << POSITION_BITS)
    for number in wanted:
        block, first = blocks[number], number * BLOCK_LENGTH
        while stops[pending] <= first:
            pending += 1
        last = pending
        while last + 1 < len(starts) and starts[last + 1] < first + BLOCK_LENGTH:
            last += 1
        position_width, width = block[POSITION_WIDTH], block[STEP_WIDTH] + block[POSITION_WIDTH]
        row, bit = block[FIRST_ROW], 64 * first_word
        for at in range(min(stops[last] - first, BLOCK_LENGTH)):
            word, shift = np.uint64(bit >> 6), np.uint64(bit & 63)
            both = words[word] >> shift | words[word + np.uint64(1)] << np.uint64(1) << np.uint64(63) - shift
            value = np.int64(both) & (1 << width) - 1
            row += value >> position_width
            decoded[np.uint64(at)] = (row & row_mask) - first_row << POSITION_BITS | value & (1 << position_width) - 1
            bit += width
        for own in range(pending, last + 1):
            for each in decoded[max(starts[own] - first, 0) : min(stops[own] - first, BLOCK_LENGTH)]:
                found[np.uint64(count)] = each
                count += int(np.uint64(each) < row_count)
        first_word += block[SIZE_BYTES] // 8
    return count
