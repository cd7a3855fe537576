"""Lets autograd and `torch.func` through a compiled function, by compiling the transformed function in its turn."""

from shardwright.transform.programs import Build, Run, Seed, TransformCache, draw_seed
from shardwright.transform.rules import call_transformed

__all__ = ["Build", "Run", "Seed", "TransformCache", "call_transformed", "draw_seed"]
