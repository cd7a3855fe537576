"""Predicts time and memory: for one op or collective, and for a whole step."""
