"""The life of one output folder."""
