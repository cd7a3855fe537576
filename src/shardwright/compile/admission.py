"""Refuses the tensors of a call that a compiled program would get wrong, before anything is changed."""

from collections.abc import Collection, Sequence

import torch

from shardwright.errors import Error
from shardwright.ir import Program
from shardwright.runtime import state
from shardwright.runtime.hollow import ADVICE, Hollow


class Admission:
    def __init__(self, program: Program, split: Collection[int], splits_state: bool) -> None:
        """`split` has the positions of the inputs that the program takes as shards."""
        self._names = [value.name for value in program.inputs]
        self._split, self._splits_state = frozenset(split), splits_state
        self._updated = frozenset(program.updates.values())
        read = {x for node in program.nodes for x in node.operands} | set(program.outputs)
        self._touched = self._updated | {position for position, value in enumerate(program.inputs) if value in read}

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        plain, may_clash = [], bool(self._updated or self._split)
        for position, (tensor, name) in enumerate(zip(tensors, self._names, strict=False)):
            if isinstance(tensor, Hollow):
                state.require_valid(tensor.shard)
                if not self._splits_state:
                    raise Error(f"{tensor.shard.name} {ADVICE} Or compile with sw.parallelize, and not sw.jit.")
                if position not in self._split:
                    raise Error(f"{tensor.shard.name} {ADVICE} Or pass the module that holds it as an argument.")
            elif tensor.is_meta:
                raise Error(f"{name} is on the meta device. Fill the model with sw.load, or only lower the step.")
            elif tensor.is_neg():
                raise Error(f"{name} has a negation pending, which kernels do not see. Pass its resolve_neg().")
            elif may_clash and position in self._touched and tensor.numel():
                plain.append((tensor.data_ptr(), position))
        if may_clash:
            self._refuse_overlap(tensors, plain)

    def _refuse_overlap(self, tensors: Sequence[torch.Tensor], starts: Sequence[tuple[int, int]]) -> None:
        """The program takes its inputs to be separate, so one that it overwrites or splits must share no memory."""
        open_spans: list[tuple[int, int]] = []
        for start, position in sorted(starts):
            open_spans = [(end, other) for end, other in open_spans if end > start]
            for _, other in open_spans:
                pair, both = {position, other}, f"{self._names[position]} and {self._names[other]} share memory"
                if pair & self._updated:
                    raise Error(
                        f"{both}, and the function overwrites one of them. "
                        "Pass one tensor and take the views inside, or clone one."
                    )
                if pair <= self._split:
                    raise Error(f"{both}, and splitting would part them. Tie weights by using one Parameter twice.")
            x = tensors[position]
            last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            open_spans.append((start + (last + 1) * x.element_size(), position))
