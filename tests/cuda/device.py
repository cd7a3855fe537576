"""A strict stand-in for CUDA cards, on the CPU build of PyTorch. `install` changes the process for good.

device.cpp holds the memory and the kernels. This module makes `torch.cuda` answer for them, and has what tests use:
`cards` to say what the cards are, and `counting` to see what some code asks of them. Work runs at once on every stream,
so a missing wait between two streams goes unnoticed.
"""

import contextlib
import ctypes
import dataclasses
import importlib.util
import time
import types
import uuid
from collections import Counter

import torch

from tests.cuda.native import library

CONTEXT_BYTES = 300 << 20
"""What a card's driver takes before the first tensor."""


@dataclasses.dataclass(frozen=True)
class Card:
    name: str = "NVIDIA A100-SXM4-40GB"
    capability: tuple[int, int] = (8, 0)
    memory: int = 40 << 30
    shared_memory: int = 163 << 10
    """The most that one block of threads can have."""
    registers: int = 1 << 16
    """Likewise."""


T4 = Card("Tesla T4", (7, 5), 15 << 30, 64 << 10)

_cards: list[Card] = []


def install(*present):
    """Gives this process the cards, with NCCL and a driver for Triton."""
    native = library()
    native.install(len(present))
    _set_cards(present)
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(len(present)))
    for index, generator in enumerate(generators):
        native.set_default_generator(index, generator._cdata)
    torch.cuda.default_generators = generators
    _patch_bindings()
    _patch_storages()

    from tests.cuda import attention, kernels, nccl

    attention.install()
    kernels.install()
    nccl.install()
    if importlib.util.find_spec("triton"):
        from tests.cuda import triton_driver

        triton_driver.install()


@contextlib.contextmanager
def cards(*present):
    """In this context the process has these cards, which may not be more than were installed."""
    before = list(_cards)
    assert len(present) <= len(torch.cuda.default_generators)
    _set_cards(present)
    try:
        yield
    finally:
        _set_cards(before)


def card(index):
    return _cards[index]


def _set_cards(present):
    _cards[:] = present
    for index, each in enumerate(present):
        _memory(index).capacity = each.memory - CONTEXT_BYTES


def _memory(index):
    return library().memory_of(index).contents


# ---- Counting


@dataclasses.dataclass
class Counts:
    synchronizations: Counter = dataclasses.field(default_factory=Counter)
    """The times that the host waited for a card, by cause. To see where, use `torch.cuda.set_sync_debug_mode`."""
    launches: Counter = dataclasses.field(default_factory=Counter)
    """By the name of the ATen op, or "triton", "nccl", "graph" and "copy to the host" or "copy from the host"."""
    allocations: int = 0
    compilations: int = 0
    """Of Triton kernels."""
    host_seconds: float = 0.0
    """The time outside kernels and collectives."""


@contextlib.contextmanager
def counting():
    """Gives `Counts`, which are filled in when the context ends."""
    counts, before, start = Counts(), _totals(), time.perf_counter()
    yield counts
    seconds, totals = time.perf_counter() - start, _totals() - before
    tables = {"synchronization": counts.synchronizations, "launch": counts.launches}
    for name, amount in totals.items():
        kind, _, detail = name.partition(" ")
        if kind in tables:
            tables[kind][detail] = int(amount)
    counts.allocations, counts.compilations = int(totals["allocations"]), int(totals["compilations"])
    counts.host_seconds = seconds - totals["kernel_seconds"]


def _totals():
    rows = (line.split("=") for line in library().read_counts().decode().splitlines())
    return Counter({name: float(amount) for name, amount in rows})


def count(what, amount=1):
    library().add_count(what.encode(), amount)


def synchronize(cause):
    library().wait_for_card(cause.encode())


@contextlib.contextmanager
def on_the_card():
    """For Python that does a card's work on host tensors. No mode of the caller's sees it, and it is no host time."""
    start = time.perf_counter()
    try:
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.inference_mode(),
        ):
            yield
    finally:
        count("kernel_seconds", time.perf_counter() - start)


def memory_at(address):
    """The number of the card that has the address, and a host tensor of the bytes from there to the allocation's end.

    The number is -1 for pinned memory. Both are None for any other.
    """
    index = ctypes.c_int()
    size = library().use_memory(address, ctypes.byref(index))
    if not size:
        return None, None
    return index.value, torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


# ---- Streams, events and graphs


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        event = super().__new__(cls, "cuda")
        event._is_timed, event._time = enable_timing, None
        return event

    def record(self, stream=None):
        super().record(stream or torch.cuda.current_stream())
        self._time = time.perf_counter() if self._is_timed else None

    def elapsed_time(self, end):
        if None in (self._time, end._time):
            raise RuntimeError("Both events must have been created with enable_timing=True, and recorded.")
        return 1e3 * (end._time - self._time)


class CUDAGraph:
    """What is launched during a capture has no effect until `replay`, which runs it on the same addresses."""

    capturing = None
    runs = True
    """If not, a replay leaves memory as it is."""

    def __init__(self, keep_graph=False):
        self._handle, self._pool = None, None

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        if self._handle is not None or library().is_capturing():
            raise RuntimeError("This CUDAGraph instance already owns a captured graph, or another is being captured.")
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._handle, self._pool, self._steps = library().begin_capture(), pool or _new_pool(), []
        CUDAGraph.capturing = self

    def capture_end(self):
        CUDAGraph.capturing = None
        self._steps.append((library().captured_steps(), lambda: None))
        try:
            library().end_capture()
        except RuntimeError:
            self.reset()
            raise

    def replay(self):
        if self._handle is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        start, counted, done = time.perf_counter(), _totals()["kernel_seconds"], 0
        for position, work in self._steps if self.runs else ():
            library().replay(self._handle, done, position)
            with on_the_card():
                work()
            done = position
        count("launch graph")
        counted = _totals()["kernel_seconds"] - counted
        count("kernel_seconds", time.perf_counter() - start - counted)  # A card goes from node to node by itself.

    def pool(self):
        return self._pool

    def reset(self):
        library().delete_graph(self._handle)
        self._handle = None

    __del__ = reset


def launch(name, work):
    """Runs `work` as one kernel. A graph that is being captured keeps it."""
    with on_the_card():
        work()
    if CUDAGraph.capturing:
        CUDAGraph.capturing._steps.append((library().captured_steps(), work))
    else:
        count(f"launch {name}")


def _new_pool():
    return 0, uuid.uuid4().int


# ---- What the CPU build leaves out


def _built_in(function):
    """Makes a function pass for one of PyTorch's compiled ones. A capture does not look inside a finalizer."""

    def __del__(*args, **kwargs):
        return function(*args, **kwargs)

    return types.FunctionType(__del__.__code__, {"__name__": "torch._C"}, closure=__del__.__closure__)


def _patch_bindings():
    """`torch.cuda` is the same in every build. This supplies the bindings that it calls."""
    native, cuda = library(), torch._C._autograd.DeviceType.CUDA.value

    def set_device(index):
        if index >= len(_cards):
            raise RuntimeError("CUDA error: invalid device ordinal")
        native.set_card(index)

    def exchange_device(index):
        if index < 0:
            return -1
        before = native.get_card()
        set_device(index)
        return before

    def set_stream(stream_id, device_index, device_type):
        set_device(device_index)
        native.set_stream(device_index, stream_id)

    def empty_cache():
        for memory in map(_memory, range(len(_cards))):
            memory.reserved = memory.allocated

    def reset_peaks(index):
        memory = _memory(index)
        memory.peak, memory.peak_reserved = memory.allocated, memory.reserved

    def memory_stats(index):
        memory = _memory(index)
        return {
            "allocated_bytes": {"all": {"current": memory.allocated, "peak": memory.peak}},
            "reserved_bytes": {"all": {"current": memory.reserved, "peak": memory.peak_reserved}},
        }

    bindings = {
        "_cuda_init": lambda: None,
        "_cuda_getArchFlags": lambda: None,
        "_cuda_getDeviceCount": lambda: len(_cards),
        "_cuda_getDevice": native.get_card,
        "_cuda_setDevice": set_device,
        "_cuda_synchronize": lambda: synchronize("device"),
        "_cuda_set_sync_debug_mode": lambda mode: native.set_synchronizing_raises(mode == 2),
        "_cuda_getCurrentStream": lambda index: (native.get_stream(index), index, cuda),
        "_cuda_getCurrentRawStream": native.get_stream,
        "_cuda_getDefaultStream": lambda index: (0, index, cuda),
        "_cuda_setStream": set_stream,
        "_cuda_emptyCache": empty_cache,
        "_host_emptyCache": lambda: None,
        "_cuda_memoryStats": memory_stats,
        "_cuda_resetPeakMemoryStats": reset_peaks,
    }
    vars(torch._C).update({name: _built_in(function) for name, function in bindings.items()}, _has_cuda=True)
    graphs = {
        "CUDAGraph": CUDAGraph,
        "graph_pool_handle": _new_pool,
        "is_current_stream_capturing": _built_in(native.is_capturing),
    }
    vars(torch.cuda.graphs).update(graphs)
    vars(torch.cuda).update(
        graphs,
        Stream=Stream,
        Event=Event,
        _exchange_device=_built_in(exchange_device),
        _maybe_exchange_device=_built_in(exchange_device),
        _get_device_properties=_built_in(_properties),
        _cudart=types.SimpleNamespace(cudaMemGetInfo=_built_in(_free_and_total)),
        _initialized=True,
        device_count=torch._C._cuda_getDeviceCount,
    )
    torch.cuda.random.device_count = torch.cuda.device_count
    Stream.__new__, Event.__new__ = (staticmethod(_built_in(kind.__new__)) for kind in (Stream, Event))
    torch.version.cuda = "12.8"


def _free_and_total(index):
    return _memory(index).capacity - _memory(index).reserved, _cards[index].memory


def _properties(index):
    own = _cards[index]
    return types.SimpleNamespace(
        name=own.name,
        major=own.capability[0],
        minor=own.capability[1],
        total_memory=own.memory,
        uuid=uuid.UUID(int=index + 1),
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=own.registers,
        shared_memory_per_block_optin=own.shared_memory,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
        is_integrated=False,
        L2_cache_size=40 << 20,
        warp_size=32,
        gcnArchName=own.name,
    )


def _patch_storages():
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def new_storage(cls, *args, **options):
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return new(cls, *args, **options)
        with torch._C._DisableTorchDispatch():
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_storage(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        library().resize_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(_built_in(new_storage))
    torch.UntypedStorage.resize_ = _built_in(resize_storage)
