"""Schedules, their families and formulas, and the few helpers that every layer above needs."""
