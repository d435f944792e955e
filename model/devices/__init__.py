"""Choosing a device, fitting runs onto it, and checking it."""
