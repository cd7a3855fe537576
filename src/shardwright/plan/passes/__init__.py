"""Rewrites of a whole program that come before its sharding is chosen."""
