"""Turns a PyTorch function into a `Program`. This is the only package that uses PyTorch's private API."""

from shardwright.capture.captured import Captured, Output
from shardwright.capture.frame import Frame
from shardwright.capture.keys import Role
from shardwright.capture.trace import capture, is_capturing

__all__ = ["Captured", "Frame", "Output", "Role", "capture", "is_capturing"]
