"""Pick one choice per node for the least node and edge cost, within limits on usage."""

from shardwright.solve.driver import least_usage, solve
from shardwright.solve.problem import Edge, Problem, Progress, Solution, Usage

__all__ = ["Edge", "Problem", "Progress", "Solution", "Usage", "least_usage", "solve"]
