"""Sharded state: parameters, gradients and optimizer state that stay split between calls."""
