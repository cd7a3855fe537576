"""Groups ops into loop nests, and lays out the values that are left in memory. It knows no target."""

from shardwright.fuse.fusion import Fused, fuse
from shardwright.fuse.loop_ir import Buffer, Call, Kernel, LoopNest, Scalar, Step, Store, Window
from shardwright.fuse.storage import Storage, storage_of

__all__ = [
    "Buffer",
    "Call",
    "Fused",
    "Kernel",
    "LoopNest",
    "Scalar",
    "Step",
    "Storage",
    "Store",
    "Window",
    "fuse",
    "storage_of",
]
