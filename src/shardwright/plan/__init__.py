"""Decides how to split a program over a cluster, and predicts the time and memory that it then takes."""

from shardwright.plan.plan import Plan
from shardwright.plan.planner import DoesNotFit, make_plan
from shardwright.plan.request import Request
from shardwright.plan.search.candidates import Pinned
from shardwright.plan.search.first_step import SteadyStep
from shardwright.sharding.distributed import DistributedProgram

__all__ = ["DistributedProgram", "DoesNotFit", "Pinned", "Plan", "Request", "SteadyStep", "make_plan"]
