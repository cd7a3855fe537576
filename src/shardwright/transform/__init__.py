"""Lets autograd and `torch.func` through a compiled function, by compiling the transformed function in its turn."""

from shardwright.transform.calls import call
from shardwright.transform.family import Family
from shardwright.transform.variants import Build, Run, Seed, draw_seed

__all__ = ["Build", "Family", "Run", "Seed", "call", "draw_seed"]
