"""Functions of text."""

from shoal.expressions.functions.text import (
    addresses,
    building,
    encodings,
    formatting,
    hashes,
    matching,
    patterns,
    searching,
    slicing,
    urls,
)

FAMILIES = (addresses, building, encodings, formatting, hashes, matching, patterns, searching, slicing, urls)
