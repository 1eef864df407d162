"""What compiled code needs in every layer: raw memory, linear sorts, and news of compilation."""
