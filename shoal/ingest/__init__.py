"""From what users have to rows of a table: decode, map, convert, constrain."""
