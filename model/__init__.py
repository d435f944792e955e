"""The GPT and its stacked trainer. Importing the package, or its protocol, does not import torch."""
