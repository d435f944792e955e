"""Formulas: their terms, their files, and those that are shipped."""
