"""Measures steps: the time of each action, timers that do not stall the device, and Chrome traces."""
