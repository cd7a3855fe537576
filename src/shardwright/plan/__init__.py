"""Decides how to split a program over a cluster, and predicts the time and memory that it then takes."""

from shardwright.plan.candidates import Pinned
from shardwright.plan.distributed import Distributed
from shardwright.plan.first_step import Steady
from shardwright.plan.plan import Plan
from shardwright.plan.planner import DoesNotFit, make_plan
from shardwright.plan.request import Request

__all__ = ["Distributed", "DoesNotFit", "Pinned", "Plan", "Request", "Steady", "make_plan"]
