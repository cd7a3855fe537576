"""Batches that the ranks pass in parts, or that only rank 0 has."""
