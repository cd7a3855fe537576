"""Explains a plan: as data, as text and as an HTML page."""
