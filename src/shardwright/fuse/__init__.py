"""Groups ops into loop nests, and lays out the values that are left in memory. It knows no target."""

from shardwright.fuse.fusion import FusedProgram, fuse
from shardwright.fuse.loop_ir import Buffer, Kernel, LibraryCall, LoopNest, Scalar, Step, Store, StridedView
from shardwright.fuse.materialization import Materialization, materialization_of

__all__ = [
    "Buffer",
    "FusedProgram",
    "Kernel",
    "LibraryCall",
    "LoopNest",
    "Materialization",
    "Scalar",
    "Step",
    "Store",
    "StridedView",
    "fuse",
    "materialization_of",
]
