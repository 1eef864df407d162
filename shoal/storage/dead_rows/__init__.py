"""Which stored rows no longer count: those that a later row of their key has replaced, and those that were deleted."""
