"""Partial updates of UNIQUE tables: rows that give some columns, and keep the others as they are."""
