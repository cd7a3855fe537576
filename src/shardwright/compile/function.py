"""A compiled function: finds or makes the program for each call, in agreement with the other ranks."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import threading
import types
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from shardwright.capture import Captured, Frame, Role, capture, is_capturing
from shardwright.cluster import join, local_device
from shardwright.compile import inputs
from shardwright.compile.entry import Entry
from shardwright.compile.lowered import Lowered
from shardwright.compile.options import KernelOptions
from shardwright.compile.pipeline import Target, arithmetic_digest, localize
from shardwright.compile.planning import Planning, shards_of
from shardwright.errors import Error
from shardwright.plan.plan import fingerprint
from shardwright.runtime import Arena, ranks
from shardwright.runtime.hollow import ADVICE, Hollow

P = ParamSpec("P")
R = TypeVar("R")

_MOST_PROGRAMS = 64


class Function(Generic[P, R]):
    """With `planning`, the function is split over the ranks. Without, it runs on its arguments' device."""

    def __init__(
        self,
        function: Callable[P, R],
        static: Sequence[str],
        planning: Planning | None,
        device: torch.device | None,
        options: KernelOptions,
    ) -> None:
        if not callable(function):
            raise Error(f"Only a function can be compiled, not {function!r}. Give options by keyword.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._static, self._planning, self._device = function, static, planning, device
        self._options = options
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._signature = inspect.signature(function)
        open_ended = any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values())
        for name in static:
            if name not in self._signature.parameters and not open_ended:
                raise Error(f"static_argnames has {name!r}, but {self._name} has no such argument.")
        self._captures: list[Captured] = []
        self._entries: list[Entry] = []
        self._compiled = 0
        self._arenas: dict[torch.device, Arena] = {}
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def _frame(self, args: Any, kwargs: Any) -> Frame:
        arguments = dict(self._signature.bind(*args, **kwargs).arguments)
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name in arguments:
                arguments |= {
                    f"**{key}" if key in arguments else key: value for key, value in arguments.pop(name).items()
                }
            elif name not in arguments and parameter.default is not parameter.empty:
                arguments[name] = parameter.default
        return Frame(self._function, arguments, self._static)

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        rest, args = dict(arguments), []
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += rest.pop(name, ())
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                args.append(rest.pop(name))
        return self._function(*args, **{name.removeprefix("**"): value for name, value in rest.items()})

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_capturing() or os.environ.get("SHARDWRIGHT_DISABLE", "0") not in ("", "0"):
            return self._function(*args, **kwargs)
        if self._planning is not None:
            join()
        with self._lock:
            if self._planning is not None and ranks.world()[1] > 1:
                return self._call_together(args, kwargs)  # type: ignore[no-any-return]
            frame = self._frame(args, kwargs)
            entry, numbers = self._find(frame)
            if entry is None:
                entry, numbers = self._remember(self._compile_alone(frame), frame)
            self._check(entry, frame)
            return entry.run(frame, numbers, _draw_seed() if entry.captured.random else 0)  # type: ignore[no-any-return]

    def _find(self, frame: Frame) -> tuple[Entry | None, Any]:
        for entry in reversed(self._entries):
            if entry.captured.key == frame.key and entry.accepts(frame):
                numbers = entry.captured.tape.replay(frame.host_inputs())
                if numbers is not None:
                    return entry, numbers
        return None, None

    def _check(self, entry: Entry, frame: Frame) -> None:
        if not entry.target.splits_state:
            for tensor in frame.tensors:
                if isinstance(tensor, Hollow):
                    raise Error(f"{tensor.shard.name} {ADVICE} Or decorate {self._name} with sw.parallelize.")
        entry.check(frame)

    def _capture(self, frame: Frame) -> Captured:
        for captured in self._captures:
            if captured.key == frame.key and captured.tape.replay(frame.host_inputs()) is not None:
                return captured
        captured = capture(frame, self._invoke)
        self._captures = [captured, *filter(None, [captured.steady]), *self._captures][:_MOST_PROGRAMS]
        return captured

    def _remember(self, entry: Entry, frame: Frame) -> tuple[Entry, Any]:
        entry.number, self._compiled = self._compiled, self._compiled + 1
        self._entries = [*self._entries, entry][-_MOST_PROGRAMS:]
        return entry, entry.captured.tape.replay(frame.host_inputs())

    def _device_for(self, frame: Frame) -> torch.device:
        if self._planning is not None and (self._device or local_device().type == "cuda"):
            return self._device or local_device()
        return next((x.device for x in frame.tensors if x.device.type not in ("cpu", "meta")), torch.device("cpu"))

    def _entry(self, captured: Captured, target: Target) -> Entry:
        working = target.plan is None or target.rank in target.plan._mesh.ranks
        arena = self._arenas.setdefault(target.device, Arena(target.device))
        return Entry(captured, target, localize(captured, target, self._options) if working else None, arena)

    def _check_ranks(self, planning: Planning) -> None:
        if planning.cluster is not None and len(planning.cluster) != ranks.world()[1]:
            what = "plan" if planning.given else "cluster"
            raise Error(
                f"The {what} describes {len(planning.cluster)} devices, but {ranks.world()[1]} ranks are running. "
                f"Start one rank for each device with torchrun, or leave the {what} out to have the ranks measured."
            )

    def _compile_alone(self, frame: Frame) -> Entry:
        planning, device = self._planning, self._device_for(frame)
        if planning is None:
            return self._entry(self._capture(frame), Target(device))
        self._check_ranks(planning)
        captured = self._capture(frame)
        moves = any(
            x.device != device for x, role in zip(frame.tensors, frame.roles, strict=True) if role is Role.STATE
        )
        if not (moves or planning.cluster or planning.request.memory is not None):
            return self._entry(captured, Target(device))
        plan = planning.plan(captured, shards_of(captured, frame), planning.cluster_for(device))
        return self._entry(captured, Target(device, plan, splits_state=moves))

    def _call_together(self, args: Any, kwargs: Any) -> Any:
        seed = None
        while True:
            frame, entry, numbers, mark, failure = None, None, None, 0, None
            try:
                frame = self._frame(args, kwargs)
                entry, numbers = self._find(frame)
                mark = inputs.digest(frame, frame.host_inputs())
                if entry is not None:
                    self._check(entry, frame)
                    seed = _draw_seed() if seed is None and entry.captured.random else seed
            except Exception as error:
                failure = error
            answers = ranks.roll_call(self._name, [mark, entry.number if entry else -1, seed or 0], failure)
            assert frame is not None
            if any(answer[0] != mark for answer in answers):
                raise inputs.difference(frame)
            if entry is not None and all(answer[1] == entry.number for answer in answers):
                return entry.run(frame, numbers, answers[0][2])
            self._remember(self._compile_together(frame), frame)

    def _compile_together(self, frame: Frame) -> Entry:
        """All capture, rank 0 plans, and all build. Each of these ends with the ranks comparing notes."""
        planning, device, (rank, _) = self._planning, self._device_for(frame), ranks.world()
        assert planning is not None

        def trace() -> tuple[Captured, Any]:
            self._check_ranks(planning)
            captured = self._capture(frame)
            constants = [zlib.crc32(ranks.as_bytes(x.cpu().contiguous()).numpy()) for x in captured.constants]  # type: ignore[arg-type]
            return captured, ((fingerprint(captured.program, captured.boundary), constants), planning.cluster is None)

        captured, traced = ranks.together(trace)
        other = next((number for number, told in enumerate(traced) if told != traced[0]), None)
        if other is not None:
            raise Error(
                f"{self._name} computes something else on rank {other} than on rank 0. Every rank needs the same model, "
                "options and constants, and no code in the step may depend on the rank."
            )
        cluster, shards = planning.cluster_for(device), shards_of(captured, frame)
        _, plans = ranks.together(lambda: (None, planning.plan(captured, shards, cluster) if rank == 0 else None))
        mesh = plans[0]._mesh

        def build(target: Target) -> tuple[Entry, list[str]]:
            entry = self._entry(captured, target)
            return entry, [
                arithmetic_digest(entry.local, device, a) for a in range(len(mesh.shape))
            ] if entry.local else []

        target = Target(device, plans[0], rank, splits_state=True)
        entry, digests = ranks.together(lambda: build(target))
        if any(digests[r][a] != digests[mesh.group(r, a)[0]][a] for r in mesh.ranks for a in range(len(mesh.shape))):
            entry, _ = ranks.together(lambda: build(dataclasses.replace(target, broadcast_replicas=True)))
        return entry

    def lower(self, *args: P.args, **kwargs: P.kwargs) -> Lowered:
        """Captures and plans the steady step, without running or changing anything.

        With no `cluster` it measures the ranks, so all of them have to call it.
        """
        with self._lock:
            frame = self._frame(args, kwargs)
            captured, planning, device = self._capture(frame), self._planning, self._device_for(frame)
            shards, steady = shards_of(captured, frame), captured.steady or captured
            if planning is None:
                return Lowered(steady, Target(device), self._options)
            if planning.cluster is None:
                join()
            cluster = planning.cluster_for(device)
            plan = planning.plan(steady, shards, cluster)
            rank = ranks.world()[0] if ranks.world()[0] in plan._mesh.ranks else plan._mesh.ranks[0]
            return Lowered(steady, Target(device, plan, rank, splits_state=len(cluster) > 1), self._options)


class _Method:
    def __init__(self, function: Function[..., Any], instance: Any) -> None:
        self._call, self.lower = types.MethodType(function, instance), functools.partial(function.lower, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def _draw_seed() -> int:
    """A step's one draw from PyTorch's generator, which is how `torch.manual_seed` decides its randomness."""
    return int(torch.randint(1 << 62, (), device="cpu"))
