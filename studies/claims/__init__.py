"""Comparisons and novelty, without torch."""
