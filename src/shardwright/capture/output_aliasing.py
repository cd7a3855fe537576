"""A program's outputs are separate tensors. This restores the aliasing that they have in eager code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.capture.dispatch.functionalization import Functionalizer
from shardwright.capture.dynamic.size_env import env_of, size_of, sizes_of
from shardwright.capture.introspection.sources import Role
from shardwright.capture.introspection.tensors import copy_into
from shardwright.ir import Shape, Strides
from shardwright.ir.index import is_dense
from shardwright.torch_internals import functorch_bindings, in_dual_level

AliasOfSharded = Callable[[Tensor, Tensor, Shape, Strides, int], Tensor]
"""Makes an alias of sharded state, from that state and the values and geometry of the view."""
_MOST_COMPARED = 1 << 22
"""Up to this many elements, it is worked out exactly whether two views overlap."""
_VIEW_NODES = tuple(
    f"{name}Backward"
    for name in (
        *("Alias", "AsStrided", "Diagonal", "Expand", "Permute", "ReshapeAlias", "Select", "Slice", "Split"),
        *("SplitWithSizes", "Squeeze", "T", "Transpose", "Unbind", "Unfold", "Unsqueeze", "View"),
    )
)


class OutputAlias(NamedTuple):
    """An output that lies in the memory of one of the program's inputs, or in that of another output."""

    output: int
    of_input: bool
    base: int
    """The position of that input or output. Outputs that overlap, none of which holds all, have one below zero."""
    shape: Shape
    strides: Strides
    offset: int
    """In bytes."""
    is_base: bool
    """Whether it is that very tensor."""
    keeps_node: bool
    """Whether its gradient takes a way of its own, as through a custom function."""
    span: int
    """The bytes of the memory that it lies in."""


def find_aliases(
    fakes: Sequence[Tensor], roles: Sequence[Role], inputs: Sequence[Tensor], memory: Functionalizer
) -> tuple[OutputAlias, ...]:
    """The outputs that alias an input or each other. New state keeps memory of its own, since it may be sharded."""
    homes = {id(memory.storage(fake)): position for position, fake in enumerate(inputs) if memory.storage(fake)}
    groups: dict[int, list[int]] = defaultdict(list)
    for number, fake in enumerate(fakes):
        if size_of(fake.numel()) != 0 and not (fake.is_conj() or fake.is_neg()):
            groups[id(memory.storage(fake))].append(number)
    views = []
    for home, members in groups.items():
        members.sort(key=lambda number: roles[number] is Role.DATA)
        whole = next((number for number in members if _fills(fakes[number])), None)
        if home in homes:
            of_input, position, base = True, homes[home], inputs[homes[home]]
        elif whole is not None:
            of_input, position, base = False, whole, fakes[whole]
        elif _overlap([fakes[number] for number in members]):
            of_input, position, base = False, -1 - members[0], None
        else:
            continue
        for number in members:
            fake, start = fakes[number], 0 if base is None else size_of(base.storage_offset()) * base.itemsize
            if roles[number] is Role.DATA and (of_input or number != whole):
                offset = size_of(fake.storage_offset()) * fake.itemsize - start
                geometry = sizes_of(fake.shape), sizes_of(fake.stride()), offset
                keeps_node = fake.requires_grad and not _is_plain_view(fake, base)
                span = size_of(fake.untyped_storage().nbytes())
                views.append(OutputAlias(number, of_input, position, *geometry, fake is base, keeps_node, span))
    return tuple(views)


def _fills(fake: Tensor) -> bool:
    is_as_large = size_of(fake.numel()) * fake.itemsize == size_of(fake.untyped_storage().nbytes())
    return is_as_large and is_dense(sizes_of(fake.shape), sizes_of(fake.stride()))


def _overlap(fakes: Sequence[Tensor]) -> bool:
    size = fakes[0].untyped_storage().nbytes() // fakes[0].itemsize
    if len(fakes) == 1 or env_of(fakes) or size > _MOST_COMPARED or len({x.dtype for x in fakes}) > 1:
        return len(fakes) > 1
    taken = torch.zeros(size, dtype=torch.bool, device="cpu")
    for fake in fakes:
        part = taken.as_strided(fake.shape, fake.stride(), fake.storage_offset())
        if part.any():
            return True
        part.fill_(True)
    return False


def _is_plain_view(fake: Tensor, base: Tensor | None) -> bool:
    if base is None or fake.dtype != base.dtype or not base.requires_grad:
        return False
    node = fake.grad_fn
    while node is not None and node is not base.grad_fn and node.name().rstrip("0123456789") in _VIEW_NODES:
        node = node.next_functions[0][0]
    return fake is base or (node is not None and (node is base.grad_fn or getattr(node, "variable", None) is base))


def restore_aliases(
    views: Sequence[OutputAlias], inputs: Sequence[Tensor], outputs: Sequence[Tensor], of_sharded: AliasOfSharded | None
) -> list[Tensor]:
    """Points the outputs at the memory that they alias. Under a transformation there is none, and they stay copies."""
    shared = list(outputs)
    buffers: dict[int, Tensor] = {}
    for view in views:
        copy = outputs[view.output]
        if view.base < 0:
            base = buffers.setdefault(view.base, torch.empty(view.span, dtype=torch.uint8, device=copy.device))
        else:
            base = (inputs if view.of_input else outputs)[view.base]
        if of_sharded is not None and "shard" in vars(base) and "whole_strides" in vars(base):
            shared[view.output] = of_sharded(base, copy, view.shape, view.strides, view.offset)
        elif view.is_base and "whole_strides" not in vars(base) and not base.is_meta:
            shared[view.output] = base
        elif all(map(_has_memory, (base, copy))) and base.device == copy.device:
            native = copy.requires_grad and base.requires_grad and not view.keeps_node
            alias = _alias(base if native else base.detach(), view, copy.dtype)
            if view.base < 0:
                copy_into(alias, copy.detach())
            if copy.requires_grad and not native:
                copy.data = alias
            else:
                shared[view.output] = alias
    return shared


def _has_memory(tensor: Tensor) -> bool:
    wrapped = functorch_bindings.is_functorch_wrapped_tensor(tensor) or in_dual_level()
    return not (wrapped or tensor.is_meta or "whole_strides" in vars(tensor))


def _alias(base: Tensor, view: OutputAlias, dtype: torch.dtype) -> Tensor:
    offset = (int(base.storage_offset()) * base.itemsize + view.offset) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(view.shape, view.strides, offset)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, view.shape, view.strides)
