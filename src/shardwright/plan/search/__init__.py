"""Searches one mesh for the fastest sharding that fits in memory."""
