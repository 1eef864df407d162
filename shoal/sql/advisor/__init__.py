"""Proposes materialized views for a workload."""
