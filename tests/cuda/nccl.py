"""NCCL for the stand-in, carried by Gloo, and Gloo's own handling of CUDA tensors.

What it keeps of the real one:

- The first call on a group needs all of its ranks, each on a card of its own.
- A group's calls run one after another, as on a stream. Sends and receives that are batched run together.
- Tags are ignored, and a batched message never matches one that is not.
- Results are there only after `wait`, and inputs must stay as they are until then.
- A time-out, or a lost peer, goes to the watchdog, which does as `TORCH_NCCL_ASYNC_ERROR_HANDLING` says.
- Shutting a group down waits for its other ranks. Aborting it does not.

Only calls from Python are served, so `DistributedDataParallel` is not.
"""

import contextlib
import functools
import os
import threading
import types

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda import device

_CUDA, _HOST = torch.device("cuda"), torch.device("cpu")
_MESSAGES = ("send", "recv")
_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
_COLLECTIVES = (
    *_IN_PLACE,
    *("allgather", "_allgather_base", "all_gather_single", "gather", "scatter", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)
_LACKING = ("recv_anysource", "allgather_coalesced")
_NO_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)
_plain = {}
"""The methods of `ProcessGroup` as they were."""
_backends = []
"""Keeps the Python half of each back end alive."""


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = types.SimpleNamespace
    supports_coalescing = True

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self.carrier = dist.ProcessGroup(store, rank, size)
        self.carrier._register_backend(_HOST, dist.ProcessGroup.BackendType.GLOO, self)
        self.blocks = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self.handling = int(os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 3))
        self.card = self.batch = self.latest = None
        self.error, self.is_aborted = ErrorType.SUCCESS, False
        _backends.append(self)

    def get_error(self):
        return self.error

    def _group_start(self):
        pass

    _group_end = _group_start

    def call(self, name, args):
        tensors = _tensors_in(args)
        _check(name, tensors, args)
        if self.is_aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}.")
        if name not in _MESSAGES or self.batch is not None:
            self.connect(tensors[0].device.index)
        if name in _MESSAGES:
            args = *args[:2], int(self.batch is None)  # In place of the tag.
        with device.on_the_card():
            call = _Call(name, args)
        if self.batch is None:
            return self.launch([call])
        self.batch.append(call)
        return None

    def connect(self, card):
        if self.card is None:
            with device.on_the_card():
                everyone = torch.empty(self.size(), 1, dtype=torch.int64)
                try:
                    _plain["allgather"](self.carrier, [list(everyone)], [torch.tensor([card])]).wait()
                except RuntimeError as error:
                    raise dist.DistBackendError(f"NCCL's first call needs every rank of the group: {error}") from None
            if len(everyone.unique()) < len(everyone):
                raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected.")
            self.card = card
        if card != self.card:
            raise dist.DistBackendError(f"This group's communicator is on cuda:{self.card}, not on cuda:{card}.")

    def launch(self, calls):
        work, is_captured = _Work(self, calls), device.CUDAGraph.capturing is not None

        def start():
            if self.latest is not None:
                self.latest.finish()
            self.latest = work
            work.start()
            if is_captured:
                work.deliver()

        device.launch("nccl", start)
        return work

    def fail(self, error, raises):
        """What the watchdog does, or with `raises` the thread that waits."""
        self.error, self.is_aborted = ErrorType.TIMEOUT, True
        if raises:
            raise dist.DistBackendError(f"NCCL operation timed out in blocking wait: {error}")
        if self.handling == 0:
            threading.Event().wait()
        if self.handling != 2:
            os.write(2, f"NCCL's watchdog is taking the entire process down: {error}\n".encode())
            os._exit(134)

    def leave(self):
        if self.card is not None and not self.is_aborted:
            with contextlib.suppress(RuntimeError):
                self.barrier().wait()
        self.is_aborted = True


def _check(name, tensors, args):
    if name in _LACKING:
        raise RuntimeError(f"ProcessGroupNCCL does not support {name}")
    for tensor in tensors:
        if tensor.device != torch.device("cuda", torch.cuda.current_device()):
            raise ValueError(
                f"NCCL got a tensor on {tensor.device} while cuda:{torch.cuda.current_device()} is current"
            )
        if not tensor.is_contiguous() and name not in ("allgather", "reduce_scatter"):
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype in _NO_DTYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    if any(getattr(args[-1], "reduceOp", None) == op for op in _BITWISE):
        raise ValueError("Cannot use a bitwise ReduceOp with NCCL")


def _tensors_in(args):
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]


def _on_host(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return device.memory_at(tensor.data_ptr())[1].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


class _Call:
    """One call on CUDA tensors, which Gloo makes on copies of them. Its first argument gets its results."""

    def __init__(self, name, args):
        self.name, self.tensors = name, _tensors_in(args)
        self.args = tree_map_only(torch.Tensor, _on_host, args)
        self.outputs = [] if name == "send" else _tensors_in(self.args[0])
        self.inputs = _tensors_in(self.args if name in ("send", *_IN_PLACE) else self.args[1:])

    def start(self, group):
        self.sent = [x.clone() for x in self.inputs]
        self.copies = tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), self.args)
        return _plain[self.name](group, *self.copies)

    def deliver(self):
        if not all(torch.equal(_bytes(now), _bytes(then)) for now, then in zip(self.inputs, self.sent, strict=True)):
            raise RuntimeError(f"an input of {self.name} was overwritten before the wait for it")
        for output, result in zip(self.outputs, _tensors_in(self.copies[0]), strict=False):
            output.copy_(result)


class _Work:
    def __init__(self, backend, calls):
        self._backend, self._calls, self._pending, self._is_delivered = backend, calls, [], False

    def start(self):
        self._pending, self._is_delivered = [call.start(self._backend.carrier) for call in self._calls], False

    def finish(self, timeout=None):
        pending, self._pending = self._pending, []
        try:
            for work in () if self._backend.is_aborted else pending:
                work.wait(timeout or self._backend.options._timeout)
        except RuntimeError as error:
            self._backend.fail(error, raises=bool(timeout) or self._backend.blocks)

    def deliver(self, timeout=None):
        self.finish(timeout)
        if not (self._is_delivered or self._backend.is_aborted):
            for call in self._calls:
                call.deliver()
        self._is_delivered = True

    def wait(self, timeout=None):
        if timeout or self._backend.blocks:
            device.synchronize("nccl")
        if self._backend.error != ErrorType.SUCCESS and not self._is_delivered:
            raise dist.DistBackendError("NCCL communicator was aborted.")
        with device.on_the_card():
            self.deliver(timeout)
        for call in () if device.CUDAGraph.capturing else self._calls:
            call.tensors = None  # Like PyTorch, this keeps them from being freed until the wait.
        return True

    def is_completed(self):
        with device.on_the_card():
            self.finish()
        return True


def _nccl_of(group):
    backend = group._get_backend(_CUDA) if _CUDA in group._device_types else None
    return backend if isinstance(backend, ProcessGroupNCCL) else None


def _through_gloo(group, name, args):
    """Gloo copies a collective's CUDA tensors to the host and back, but takes a message's address for the host's."""
    group._get_backend(_CUDA)
    if name not in _COLLECTIVES:
        raise RuntimeError(f"Gloo cannot {name} CUDA tensors: writev: Bad address")
    device.synchronize("gloo")
    with device.on_the_card():
        call = _Call(name, args)
        work = call.start(group)
        work.wait()
        call.deliver()
    return work


def _routed(name):
    def method(group, *args):
        if not any(tensor.is_cuda for tensor in _tensors_in(args)):
            return _plain[name](group, *args)
        nccl = _nccl_of(group)
        return nccl.call(name, args) if nccl else _through_gloo(group, name, args)

    return method


def _start_coalescing(group, _):
    _nccl_of(group).batch = []


def _end_coalescing(group, _):
    nccl = _nccl_of(group)
    calls, nccl.batch = nccl.batch, None
    return nccl.launch(calls)


def _barrier(group, opts):
    if opts.device.type != "cuda":
        return _plain["barrier"](group, opts)
    group.allreduce([torch.zeros(1, device="cuda")], dist.AllreduceOptions()).wait()
    device.synchronize("barrier")
    return None


def _end(group, name):
    if (nccl := _nccl_of(group)) is not None:
        nccl.is_aborted |= name == "abort"
        nccl.leave()
    _plain[name](group)


def install():
    methods = {name: _routed(name) for name in (*_MESSAGES, *_COLLECTIVES, *_LACKING)}
    methods |= {name: functools.partialmethod(_end, name) for name in ("abort", "shutdown")}
    methods |= {"_start_coalescing": _start_coalescing, "_end_coalescing": _end_coalescing, "barrier": _barrier}
    for name, method in methods.items():
        if hasattr(dist.ProcessGroup, name):  # Some were renamed between releases.
            _plain[name] = getattr(dist.ProcessGroup, name)
            setattr(dist.ProcessGroup, name, method)
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, c10d.default_pg_timeout / 3
    torch.cuda.nccl.version = lambda: (2, 27, 5)
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
