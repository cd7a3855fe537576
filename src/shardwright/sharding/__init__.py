"""The meaning of a plan: placements, strategies, resharding and partitioning."""
