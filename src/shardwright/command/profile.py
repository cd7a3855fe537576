"""`shardwright profile`: measures the ranks of a job, and has rank 0 write the cluster file."""

from argparse import Namespace

import torch

from shardwright.cluster import Cluster, local_device
from shardwright.cluster.group import WORLD
from shardwright.errors import Error


def run(options: Namespace) -> None:
    if options.device == "cuda" and local_device().type != "cuda":
        raise Error("--device is cuda, but there is no GPU for this rank.")
    if options.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    cluster = Cluster.measure(device="cpu" if options.device == "cpu" else None)
    if WORLD.rank != 0:
        return
    cluster.save(options.file)
    print(f"{cluster}\nWrote {options.file}")
    if WORLD.process_group is None:
        print(f"To measure several devices: torchrun --nproc-per-node N -m shardwright profile {options.file}")
