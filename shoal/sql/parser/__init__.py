"""From text to the statements of `ast.py`."""
