"""Joins the stages into a callable function: guards, agreement among ranks, and the caches between calls."""
