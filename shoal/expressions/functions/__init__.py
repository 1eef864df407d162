"""Doris's functions and operators. Each is one `Function` in its family's list, and `registry.py` joins the lists."""
