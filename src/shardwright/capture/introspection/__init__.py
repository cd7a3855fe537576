"""Reads and replaces the state of Python objects, tensors and PyTorch's modes without running the user's code."""
