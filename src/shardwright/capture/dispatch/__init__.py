"""Turns the PyTorch ops of a trace into functional IR."""
