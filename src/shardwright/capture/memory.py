"""Makes mutation functional: knows which value each traced tensor holds at present.

A storage holds one value, its base. Any other tensor on that storage is a chain of views of the base. Writing to
it gives the storage a new base, and a view of an older base is taken again when it is next read.
"""

from dataclasses import dataclass, field

import torch

from shardwright.capture.host import Symbol
from shardwright.capture.origins import user_line
from shardwright.errors import Error
from shardwright.ir import Node, Number, Strides, Type, Value
from shardwright.ir.index import dense_strides, memory_order
from shardwright.ops.strided import Strided, StridedWrite
from shardwright.ops.views import View, overwrite, permute, reshape

_Geometry = tuple[tuple[int, ...], Strides, int, torch.dtype]


def _geometry(tensor: torch.Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype


@dataclass
class Storage:
    base: Value
    geometry: _Geometry
    handle: torch.UntypedStorage
    """Keeps the storage alive, so that no other gets its address."""
    owner: str = ""
    host: Symbol | Number | None = None
    """The one element, if it is known on the host."""
    views: dict[_Geometry, tuple[Value, Value]] = field(default_factory=dict)
    """The value of each view, and the base that it was taken of."""


class Memory:
    def __init__(self) -> None:
        self._storages: dict[int, Storage] = {}

    def storage(self, tensor: torch.Tensor) -> Storage | None:
        return self._storages.get(tensor.untyped_storage()._cdata)

    def bind(self, tensor: torch.Tensor, value: Value, owner: str = "") -> Storage:
        """Notes that `tensor` holds `value`. On a known storage, `value` must be a view of its present base."""
        storage, geometry = self.storage(tensor), _geometry(tensor)
        if storage is None:
            handle = tensor.untyped_storage()
            storage = self._storages[handle._cdata] = Storage(value, geometry, handle, owner)
        elif geometry != storage.geometry:
            storage.views[geometry] = value, storage.base
        return storage

    def read(self, tensor: torch.Tensor) -> Value:
        storage, geometry = self.storage(tensor), _geometry(tensor)
        if storage is None:
            raise Error(f"{user_line()}: this tensor was traced in another capture, and has no value here.")
        if geometry == storage.geometry:
            return storage.base
        if geometry not in storage.views:
            storage.views[geometry] = _strided(storage, geometry), storage.base
        view, base = storage.views[geometry]
        if base is not storage.base:
            view = _replay(view, base, storage.base)
            storage.views[geometry] = view, storage.base
        return view

    def write(self, tensor: torch.Tensor, value: Value) -> Storage:
        storage = self.storage(tensor)
        assert storage is not None
        if storage.base.type.numel == 0 < tensor.numel():  # An empty `out=` argument, which the op has resized.
            storage.base, storage.geometry = value, _geometry(tensor)
        view = self.read(tensor)
        if all(isinstance(node.op, View) for node in _chain(view, storage.base)):
            storage.base = overwrite(storage.base, view, value)
        else:
            flat, order = _flat(storage, _geometry(tensor))
            _, strides, offset, _ = _geometry(tensor)
            written = StridedWrite(strides, offset)(flat.type, flat, value)
            laid_out = reshape(written, [storage.base.shape[dim] for dim in order])
            storage.base = permute(laid_out, [order.index(dim) for dim in range(len(order))])
        storage.host = None
        return storage


def _chain(view: Value, base: Value) -> list[Node]:
    chain = []
    while view is not base:
        assert view.node is not None
        chain.append(view.node)
        view = view.node.operands[0]
    return chain


def _replay(view: Value, old: Value, new: Value) -> Value:
    if view is old:
        return new
    node = view.node
    assert node is not None
    return Node(node.op, [_replay(node.operands[0], old, new)], node.types).results[node.results.index(view)]


def _flat(storage: Storage, geometry: _Geometry) -> tuple[Value, list[int]]:
    """The base as it lies in memory, for a view that is defined by its strides. Also gives the dimensions' order."""
    shape, strides, offset, dtype = storage.geometry
    order = memory_order(strides)
    dense = all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape, order), strict=True))
    reach = geometry[2] + sum((size - 1) * stride for size, stride in zip(geometry[0], geometry[1], strict=True))
    if not dense or offset or dtype != geometry[3] or reach >= max(storage.base.type.numel, 1):
        raise Error(
            f"{user_line()}: this view depends on how its tensor lies in memory, in a way that cannot be captured. "
            "Take it of a contiguous clone, and do not write through a view that changes the dtype."
        )
    return reshape(permute(storage.base, order), [storage.base.type.numel]), order


def _strided(storage: Storage, geometry: _Geometry) -> Value:
    flat, _ = _flat(storage, geometry)
    shape, strides, offset, dtype = geometry
    return Strided(strides, offset)(Type(shape, dtype), flat)
