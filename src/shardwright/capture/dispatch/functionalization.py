"""Functionalization: turns mutation and views into values, by tracking which value each fake tensor holds at present.

A storage holds one value, its base. Any other tensor on that storage is a chain of views of the base. Writing to it
gives the storage a new base, and a view of an older base is replayed when it is next read.
"""

import functools
import math
from dataclasses import dataclass, field

import torch

from shardwright.capture.dynamic.host_scalars import Symbol
from shardwright.capture.dynamic.size_env import size_of, sizes_of
from shardwright.capture.introspection.callers import user_line
from shardwright.errors import GraphBreak
from shardwright.ir import Node, Number, QualifiedName, Strides, Type, Value
from shardwright.ir.index import is_dense, memory_order
from shardwright.ir.structure import NO_MODULE
from shardwright.ops import library
from shardwright.ops.elementwise import neg
from shardwright.ops.lowering import aten
from shardwright.ops.views import Broadcast, Strided, StridedWrite, View, full, overwrite, permute, reshape, take_slice
from shardwright.torch_internals import disable_dispatch_modes

_Geometry = tuple[tuple[int, ...], Strides, int, torch.dtype]
_INVERSES = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
}


def _geometry(tensor: torch.Tensor) -> _Geometry:
    return sizes_of(tensor.shape), sizes_of(tensor.stride()), size_of(tensor.storage_offset()), tensor.dtype


@dataclass
class FunctionalStorage:
    base: Value
    geometry: _Geometry
    handle: torch.UntypedStorage
    """Keeps the storage alive, so that no other gets its address."""
    owner: QualifiedName = NO_MODULE
    host: Symbol | Number | None = None
    """The one element, if it is known on the host."""
    borrowed: bool = False
    """Whether eager code would share this memory with an array or a buffer outside PyTorch."""
    views: dict[_Geometry, tuple[Value, Value]] = field(default_factory=dict)
    """The value of each view, and the base that it was taken of."""


class Functionalizer:
    def __init__(self) -> None:
        self._storages: dict[int, FunctionalStorage] = {}

    def storage(self, tensor: torch.Tensor) -> FunctionalStorage | None:
        return self._storages.get(tensor.untyped_storage()._cdata)

    def base(self, tensor: torch.Tensor) -> Value:
        return self._storages[tensor.untyped_storage()._cdata].base

    def bind(self, tensor: torch.Tensor, value: Value, owner: QualifiedName = NO_MODULE) -> FunctionalStorage:
        """Notes that `tensor` holds `value`. On a known storage, `value` must be a view of its present base."""
        storage, geometry = self.storage(tensor), _geometry(tensor)
        if storage is None:
            handle = tensor.untyped_storage()
            storage = self._storages[handle._cdata] = FunctionalStorage(
                _resolved(value, tensor), geometry, handle, owner
            )
        elif geometry != storage.geometry:
            storage.views[geometry] = value, storage.base
        return storage

    def read(self, tensor: torch.Tensor) -> Value:
        return _resolved(self.stored(tensor), tensor)

    def stored(self, tensor: torch.Tensor) -> Value:
        """The elements as they lie in memory, before any conjugation or negation that the tensor has pending."""
        storage, geometry = self.storage(tensor), _geometry(tensor)
        if storage is None:
            raise GraphBreak(f"{user_line()}: this tensor was traced in another capture, and has no value here.")
        if geometry == storage.geometry:
            return storage.base
        if 0 in geometry[0]:
            return full(geometry[0], 0, tensor.dtype)
        if geometry not in storage.views:
            storage.views[geometry] = _strided(storage, geometry), storage.base
        view, base = storage.views[geometry]
        if base is not storage.base:
            view = _replay(view, base, storage.base)
            storage.views[geometry] = view, storage.base
        return view

    def write(self, tensor: torch.Tensor, value: Value, uniform: bool = False) -> FunctionalStorage:
        """Only a `uniform` value, whose elements are all equal, may be written to an expanded tensor."""
        storage, geometry = self.storage(tensor), _geometry(tensor)
        assert storage is not None
        if 0 in geometry[0]:
            return storage
        if storage.borrowed:
            raise GraphBreak(
                f"{user_line()}: this writes to a tensor that borrows its memory from a NumPy array, which later "
                "calls would not change. Clone the tensor, or make it outside the compiled function and pass it in."
            )
        self.resize(tensor)
        view, value = self.stored(tensor), _resolved(value, tensor)
        if _repeated(geometry) and not uniform:
            raise GraphBreak(
                f"{user_line()}: this writes to an expanded tensor, whose elements share memory. Clone it."
            )
        chain = _chain(view, storage.base)
        if not chain or (all(map(_is_invertible, chain)) and not _repeated(storage.geometry)):
            storage.base = functools.reduce(_write_back, chain, value)
        else:
            flat = _flat(storage, geometry)
            for dim in _repeated(geometry):
                value = take_slice(value, dim, 0, 1)
            written = StridedWrite(geometry[1], geometry[2])(flat.type, flat, value)
            storage.base = _from_flat(storage, written)
        storage.host = None
        return storage

    def resize(self, tensor: torch.Tensor) -> None:
        """Follows a tensor that has grown from nothing, as an empty `out=` argument does."""
        storage = self.storage(tensor)
        if storage is not None and storage.base.type.numel == 0:
            storage.base, storage.geometry = full(sizes_of(tensor.shape), 0, tensor.dtype), _geometry(tensor)


def _resolved(value: Value, tensor: torch.Tensor) -> Value:
    """Applies the tensor's pending conjugation or negation. Doing so twice gives `value` again."""
    if tensor.is_conj():
        value = library.call(aten.conj_physical.default, [value], {}, [value.type]).result
    return neg(value) if tensor.is_neg() else value


def _repeated(geometry: _Geometry) -> list[int]:
    """The expanded dimensions, along which all elements share their memory."""
    return [
        dim for dim, (size, stride) in enumerate(zip(*geometry[:2], strict=True)) if stride == 0 and size not in (0, 1)
    ]


def _chain(view: Value, base: Value) -> list[Node]:
    """The view nodes that lead from `view` back to `base`."""
    chain = []
    while view is not base:
        assert view.node is not None
        chain.append(view.node)
        view = view.node.operands[_source(view.node)]
    return chain


def _is_invertible(node: Node) -> bool:
    if isinstance(node.op, library.Aten):
        return node.op.overload in _INVERSES
    return isinstance(node.op, View) and not isinstance(node.op, Broadcast)


def _write_back(contents: Value, node: Node) -> Value:
    """The operand of an invertible view, as it is after the view has been overwritten with `contents`."""
    if isinstance(node.op, library.Aten):
        return library.call(_INVERSES[node.op.overload], [contents], {}, [node.operands[0].type]).result
    return overwrite(node.operands[0], node.result, contents)


def _replay(view: Value, old: Value, new: Value) -> Value:
    if view is old:
        return new
    node = view.node
    assert node is not None
    operands = [_replay(x, old, new) if position == _source(node) else x for position, x in enumerate(node.operands)]
    return Node(node.op, operands, node.types).results[node.results.index(view)]


def _source(node: Node) -> int:
    """The operand that a view is taken of. A base with gaps is first written into a vector."""
    return int(isinstance(node.op, StridedWrite))


def _is_dense(geometry: _Geometry) -> bool:
    return not geometry[2] and is_dense(*geometry[:2])


def _reach(geometry: _Geometry) -> int:
    """The storage offset of the last element."""
    return geometry[2] + sum((size - 1) * stride for size, stride in zip(geometry[0], geometry[1], strict=True))


def _lies_within(view: _Geometry, base: _Geometry) -> bool:
    """Whether the view avoids the gaps between the base's elements, which hold no known value."""
    if view[3] != base[3] or _reach(view) > max(_reach(base), 0):
        return False
    if _is_dense(base):
        return True
    with disable_dispatch_modes():
        held = torch.zeros(_reach(base) + 1, dtype=torch.bool, device="cpu")
        held.as_strided(*base[:3]).fill_(True)
        return int(held.sum()) == math.prod(base[0]) and bool(held.as_strided(*view[:3]).all())


def _flat(storage: FunctionalStorage, geometry: _Geometry) -> Value:
    """The base as it lies in memory, for a view that is defined by its strides."""
    _, strides, offset, dtype = storage.geometry
    if not _lies_within(geometry, storage.geometry):
        raise GraphBreak(
            f"{user_line()}: this view depends on how its tensor lies in memory, in a way that cannot be captured. "
            "Take it of a contiguous clone, and do not write through a view that changes the dtype."
        )
    if _is_dense(storage.geometry):
        return reshape(permute(storage.base, memory_order(strides)), [storage.base.type.numel])
    empty = full((_reach(storage.geometry) + 1,), 0, dtype)
    return StridedWrite(strides, offset)(empty.type, empty, storage.base)


def _from_flat(storage: FunctionalStorage, flat: Value) -> Value:
    shape, strides, offset, _ = storage.geometry
    if not _is_dense(storage.geometry):
        return Strided(strides, offset)(storage.base.type, flat)
    order = memory_order(strides)
    return permute(reshape(flat, [shape[dim] for dim in order]), [order.index(dim) for dim in range(len(order))])


def _strided(storage: FunctionalStorage, geometry: _Geometry) -> Value:
    flat = _flat(storage, geometry)
    shape, strides, offset, dtype = geometry
    return Strided(strides, offset)(Type(shape, dtype), flat)
