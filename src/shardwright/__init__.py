"""Shardwright: a compiler that splits a PyTorch training step over unequal devices, and fuses each one's share."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Cluster",
    "Error",
    "Exported",
    "Plan",
    "gather",
    "jit",
    "load",
    "loop_of",
    "parallelize",
    "prepare",
    "register_op",
    "save",
    "save_adapter",
    "share_loading",
    "state_dict",
    "verify",
]

# A name is imported when it is first used, so that `shardwright --help` does not wait for PyTorch.
_HOMES = {
    "Cluster": "shardwright.cluster",
    "Error": "shardwright.errors",
    "Exported": "shardwright.frontends.exported",
    "Plan": "shardwright.plan",
    "gather": "shardwright.runtime.state.distribute",
    "jit": "shardwright.frontends.decorators",
    "load": "shardwright.checkpoint",
    "loop_of": "shardwright.frontends.prepare",
    "parallelize": "shardwright.frontends.decorators",
    "prepare": "shardwright.frontends.prepare",
    "register_op": "shardwright.capture.dispatch.custom_ops",
    "save": "shardwright.checkpoint",
    "save_adapter": "shardwright.checkpoint",
    "share_loading": "shardwright.integrations.loading",
    "state_dict": "shardwright.checkpoint",
    "verify": "shardwright.verification.comparison",
}

if TYPE_CHECKING:
    from shardwright.capture.dispatch.custom_ops import register_op
    from shardwright.checkpoint import load, save, save_adapter, state_dict
    from shardwright.cluster import Cluster
    from shardwright.errors import Error
    from shardwright.frontends.decorators import jit, parallelize
    from shardwright.frontends.exported import Exported
    from shardwright.frontends.prepare import loop_of, prepare
    from shardwright.integrations.loading import share_loading
    from shardwright.plan import Plan
    from shardwright.runtime.state.distribute import gather
    from shardwright.verification.comparison import verify
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'shardwright' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
