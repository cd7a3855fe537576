"""Shardwright: a compiler that splits a PyTorch training step over unequal devices, and fuses each one's share."""

from shardwright.api import jit, parallelize
from shardwright.cluster import Cluster
from shardwright.errors import Error
from shardwright.plan import Plan
from shardwright.runtime.state import gather

__all__ = ["Cluster", "Error", "Plan", "gather", "jit", "parallelize"]
