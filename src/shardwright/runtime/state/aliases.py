"""Aliases of sharded state. They lose their data with it, and share its memory again once it is gathered.

An alias that a step has returned has a copy of its values, and can be read until the state changes.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch

from shardwright.capture.introspection.tensors import copy_into
from shardwright.errors import Error
from shardwright.ir import Shape, Strides
from shardwright.runtime.state.tensor import (
    METADATA,
    DatalessTensor,
    ShardedTensor,
    SharedStorage,
    StorageView,
    drop_data,
    extent,
    make_sharded,
    name_of,
    overlaps,
    placeholder,
    refusal_for,
    restore_data,
)
from shardwright.torch_internals import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    OpOverload,
    TorchDispatchMode,
    bindings,
    pytree,
)

_RAW = {
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr", "const_data_ptr", "_base", "set_"),
    *("untyped_storage", "storage", "_typed_storage", "storage_offset", "as_strided", "is_set_to"),
}
"""These reach memory that no later check would see, or that the copy does not have."""


@dataclass
class _Link:
    view: StorageView
    bases: list[ShardedTensor]
    """The split tensors that it overlaps. Nothing else may be keeping them."""
    copy: torch.Tensor | None = None
    version: int = 0
    """That of the one base's shard, when the copy was made."""

    def values(self) -> torch.Tensor | None:
        """The copy, as long as it is right."""
        if self.copy is None:
            return None
        shard = self.bases[0].shard
        if shard.version != self.version or not shard.valid:
            self.copy = None
        return None if shard.zeroed else self.copy


class Alias(DatalessTensor):
    _shardwright_link: _Link

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in METADATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        in_place = function.__name__ == "__set__" or (name.endswith("_") and not name.endswith("__"))
        if name in _RAW or (in_place and args and isinstance(args[0], Alias)):
            raise refusal_for((args, kwargs))
        return _on_copies(function, args, kwargs)

    def _dispatch(self, op: OpOverload, args: object, kwargs: object) -> Any:
        if op.overloadpacket.__name__ in (*_RAW, "alias", "_has_compatible_shallow_copy_type"):
            raise self._refusal()
        return _on_copies(op, args, kwargs)

    def _refusal(self) -> Error:
        link = self._shardwright_link
        advice = "Call sw.gather on that state, or on this tensor, on all ranks first."
        if link.values() is None:
            advice += " To keep the values of one moment, clone it before the next step."
        else:
            advice += " Until then it can only be read: write to its clone(), or take that to NumPy or to another step."
        return Error(f"This tensor shares memory with {_names(link)}, which is split over the ranks. {advice}")

    def __repr__(self) -> str:  # type: ignore[override]
        if (values := self._shardwright_link.values()) is None:
            return f"<an alias of {_names(self._shardwright_link)}: {list(self.shape)}, split over the ranks>"
        return repr(values)

    def __reduce_ex__(self, protocol: object) -> Any:
        return readable(self).__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        return self.detach()


def _names(link: _Link) -> str:
    return link.bases[0].shard.name + " and more" * (len(link.bases) > 1)


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """For an alias its present values, which must not be written to. Any other tensor as it is."""
    if not isinstance(tensor, Alias):
        return tensor
    if (values := tensor._shardwright_link.values()) is None:
        raise tensor._refusal()
    return values


def bases_of(alias: Alias) -> list[ShardedTensor]:
    return alias._shardwright_link.bases


def alias_of_sharded(
    base: torch.Tensor, copy: torch.Tensor, shape: Shape, strides: Strides, byte_offset: int
) -> torch.Tensor:
    """A view of split state, whose geometry is relative to `base` when that is whole. `copy` has the view's values.

    It can be read until `base` changes, and cannot be written to. Once `base` is gathered, it is a plain view of it.
    """
    assert isinstance(base, ShardedTensor) and copy.shape == tuple(shape)
    if not copy.numel():
        return copy
    if base.shard.view is None:
        memory = SharedStorage(extent(base.shape, base.whole_strides, base.itemsize), base.device)
        link_aliases(base, StorageView(memory, 0, tuple(base.shape), base.whole_strides, base.dtype))
    view = cast(StorageView, base.shard.view)
    return _with_copy(
        base, copy, StorageView(view.memory, view.start + byte_offset, tuple(shape), tuple(strides), copy.dtype)
    )


def _with_copy(base: ShardedTensor, copy: torch.Tensor, view: StorageView) -> torch.Tensor:
    with torch.inference_mode(False), torch.enable_grad():  # Its gradient goes the way of the copy's.
        alias = copy.clone() if copy.requires_grad else placeholder(copy.shape, copy.dtype, base.device).detach()
    _make_alias(alias, _Link(view, [base], copy, base.shard.version))
    return alias


def detach_alias(tensor: torch.Tensor, view: StorageView) -> None:
    """Drops an alias's data. `link_aliases` then adds the state that it overlaps."""
    _make_alias(tensor, _Link(view, []))


def _make_alias(tensor: torch.Tensor, link: _Link) -> None:
    drop_data(tensor, Alias, link.view.strides)
    vars(tensor)["_shardwright_link"], link.view.memory.aliases[id(tensor)] = link, tensor


def _aliases_at(view: StorageView | None) -> list[Alias]:
    aliases = cast(list[Alias], list(view.memory.aliases.values())) if view else []
    return [alias for alias in aliases if view and overlaps(alias._shardwright_link.view.span, view.span)]


def link_aliases(tensor: ShardedTensor, view: StorageView) -> None:
    """Records where newly sharded state lay, and makes it a base of the aliases that overlap it."""
    tensor.shard.view, view.memory.state[id(tensor)] = view, tensor
    for alias in _aliases_at(view):
        alias._shardwright_link.bases.append(tensor)


def restore_aliases(tensor: torch.Tensor, view: StorageView) -> None:
    """For state that has been gathered: each alias that was waiting for no other base gets its data back."""
    del view.memory.state[id(tensor)]
    for alias in list(cast(Sequence[Alias], view.memory.aliases.values())):
        link = alias._shardwright_link
        link.bases = [base for base in link.bases if base is not tensor]
        if not link.bases:
            del view.memory.aliases[id(alias)], alias._shardwright_link
            restore_data(alias, link.view.tensor())
            if alias._is_view() and alias.requires_grad:  # Autograd may have looked at its strides meanwhile.
                torch.autograd.graph.increment_version(alias)


def has_aliases(tensor: ShardedTensor) -> bool:
    return bool(_aliases_at(tensor.shard.view))


def unlink_aliases(tensor: ShardedTensor) -> None:
    """Before `tensor.data = new`. The aliases stay with a new tensor that has the old values."""
    view = tensor.shard.view
    if view is None:
        return
    tensor.shard.view = None
    del view.memory.state[id(tensor)]
    if aliases := _aliases_at(view):
        for link in (alias._shardwright_link for alias in aliases):
            link.bases = [base for base in link.bases if base is not tensor]
        with torch.inference_mode(False):
            name, local = f"the former data of {tensor.shard.name}", tensor.shard.local.clone()
            heir = placeholder(tensor.shape, tensor.dtype, tensor.device).detach()
        link_aliases(
            make_sharded(heir, dataclasses.replace(tensor.shard, name=name, local=local), tensor.whole_strides), view
        )


def _on_copies(function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function on the aliases' values. A result that is a view of those is an alias too."""
    lent: dict[int, tuple[Alias, torch.Tensor]] = {}

    def lend(alias: Alias) -> torch.Tensor:
        values, view = readable(alias), alias._shardwright_link.view
        if alias.requires_grad != values.requires_grad:  # The copy would leave it out of the graph.
            raise alias._refusal()
        if values.stride() != view.strides:  # They decide what is a view, and where it lies.
            values = copy_into(values.new_empty_strided(view.shape, view.strides), values)
        lent.setdefault(_storage_of(values), (alias, values))
        return values

    def adopt(result: torch.Tensor) -> torch.Tensor:
        if _storage_of(result) not in lent or not result.numel():
            return result
        alias, values = lent[_storage_of(result)]
        link = alias._shardwright_link
        if result is values:
            return alias
        view = StorageView.of(result, link.view.memory)
        start = view.start - int(values.storage_offset()) * values.itemsize + link.view.start
        compact = result if values is link.copy else result.clone()
        return _with_copy(link.bases[0], compact, dataclasses.replace(view, start=start))

    args, kwargs = pytree.tree_map_only(Alias, lend, (args, kwargs))
    if not lent:  # It lies in something that cannot be looked into.
        raise refusal_for(())
    with _ReadOnly(lent):
        results = function(*args, **kwargs)
    is_nested = isinstance(results, tuple | list) and results and isinstance(results[0], torch.Tensor)
    return (
        pytree.tree_map_only(torch.Tensor, adopt, results)
        if is_nested or isinstance(results, torch.Tensor)
        else results
    )


def _storage_of(tensor: torch.Tensor) -> int:
    with DisableTorchFunction():
        return tensor.untyped_storage()._cdata if bindings._has_storage(tensor) else 0


class _ReadOnly(TorchDispatchMode):
    def __init__(self, lent: dict[int, tuple[Alias, torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lent = lent

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in op._schema.arguments:
            is_statistic = argument.name in ("running_mean", "running_var") and given.get("training")
            if is_statistic or (argument.alias_info and argument.alias_info.is_write):
                for tensor in pytree.tree_leaves(given.get(argument.name)):
                    if isinstance(tensor, torch.Tensor) and _storage_of(tensor) in self._lent:
                        raise self._lent[_storage_of(tensor)][0]._refusal()
        return op(*args, **(kwargs or {}))
