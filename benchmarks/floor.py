"""The matmul floor: how long a step would take if it had only its matrix products and convolutions, split perfectly."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks.workloads import Workload

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_CONVOLUTIONS = (_aten.convolution, _aten.convolution_backward)


class Floor(TorchDispatchMode):
    """The calls of one forward and backward pass, ready to be repeated. Attention counts as its products."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.flops = 0
        self._calls: dict[str, Callable[[], object]] = {}
        self._counts: Counter[str] = Counter()
        model, batch = workload.model(), workload.batch()
        self.parameters = sum(weight.numel() for weight in model.parameters())
        with sdpa_kernel(SDPBackend.MATH), self:
            model(**batch)["loss"].backward()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = func.overloadpacket, kwargs or {}
        result = func(*args, **kwargs)
        if op in _PRODUCTS or op in _CONVOLUTIONS:
            self.flops += flop_registry[op](*args, **kwargs, out_val=result)
            key = str([op, *((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args)])
            self._counts[key] += 1
            if key not in self._calls:
                kept = {"out": result.clone()} if op in _PRODUCTS else {}  # so that allocating is not timed
                self._calls[key] = partial(op, *args, **kwargs, **kept)
        return result

    @torch.no_grad()
    def measure(self) -> float:
        """Collective. All ranks do the whole work at once, and their speeds add up."""
        dist.barrier()
        start = time.perf_counter()
        for key in self._counts.elements():
            self._calls[key]()
        speed = torch.tensor(1 / (time.perf_counter() - start), dtype=torch.float64)
        dist.all_reduce(speed)
        return 1 / speed.item()
