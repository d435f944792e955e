"""The built-in GPT, as a stack of runs that train together."""
