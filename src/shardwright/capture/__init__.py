"""Turns a PyTorch function into a `Program`."""

from shardwright.capture.captured import Captured, Output
from shardwright.capture.guards.frame import Frame
from shardwright.capture.introspection.sources import Role
from shardwright.capture.tracer import capture, is_capturing

__all__ = ["Captured", "Frame", "Output", "Role", "capture", "is_capturing"]
