"""Brings each user's rows together, in buckets and with slots: in tables that have that, or by streaming."""
