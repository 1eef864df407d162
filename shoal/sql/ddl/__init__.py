"""Statements that create, alter and drop."""
