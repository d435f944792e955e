"""Samplers, each a pure function of the trials so far."""
