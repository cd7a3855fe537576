"""Deferred tensors, which stand for values that are yet to be computed or that lie sharded, and the ops on them.

They sit below autograd, so backward passes, hooks and custom functions work as they do on any tensor. A view records
only how it was taken. Any other op becomes a task, unless its operands are whole by now or it cannot be captured: then
it runs eagerly, on whole values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from shardwright.capture.captured import FlatCall
from shardwright.capture.dispatch.schemas import map_leaves, schema_of, tensors_in
from shardwright.capture.introspection.callers import is_checkpointed, user_line
from shardwright.capture.introspection.tensors import copy_into, unsupported_kind
from shardwright.errors import Error
from shardwright.frontends.deferred.engine import cell_of
from shardwright.frontends.deferred.operations import (
    BaseLayout,
    Operation,
    OperationBuilder,
    TensorArgument,
    ViewStep,
    captured_op,
    returns_operands,
)
from shardwright.frontends.deferred.queue import QUEUE, gathered, plain_dispatch
from shardwright.frontends.deferred.tasks import Cell, Future, SharedSeed, Task, TaskKind
from shardwright.ir import Phase, Shape, Strides
from shardwright.ir.index import dense_strides, is_dense
from shardwright.runtime.state.distribute import require_valid
from shardwright.runtime.state.tensor import ShardedTensor, extent
from shardwright.torch_internals import (
    DispatchKey,
    OpOverload,
    bindings,
    current_autograd_node,
    make_wrapper_subclass,
    no_dispatch,
)
from shardwright.transform import draw_seed

aten = torch.ops.aten
_SAME_VIEW = (aten.detach.default, aten.alias.default)
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class DeferredTensor(Tensor):
    _shardwright_cell: Cell
    _shardwright_views: tuple[ViewStep, ...]
    whole_class = Tensor
    """What a capture takes it for."""

    __torch_function__ = bindings._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with QUEUE.lock:
            return _dispatch(op, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return cast(Tensor, Tensor.data.__get__(self))  # type: ignore[attr-defined]

    @data.setter
    def data(self, new: Tensor) -> None:
        require_same_data(self, new)

    def tolist(self) -> Any:
        return read(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The values of state are a copy, which therefore cannot be written to."""
        array = read(self).detach().requires_grad_(self.requires_grad).numpy(force=force)
        if plain_of(self) is None:
            array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        text, node = repr(read(self).detach()), self.grad_fn
        return f"{text[:-1]}, grad_fn=<{node.name()}>)" if node else text

    def __format__(self, spec: str) -> str:
        return format(read(self).detach(), spec) if spec or not self.dim() else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return read(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return read(self).detach().clone().requires_grad_(self.requires_grad)

    def data_ptr(self) -> int:
        return in_memory(self).data_ptr()

    def untyped_storage(self) -> Any:
        return in_memory(self).untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return in_memory(self).__dlpack__(*args, **kwargs)


def deferred(
    cell: Cell, views: tuple[ViewStep, ...] = (), layout: tuple[Shape, Strides, int, torch.dtype] | None = None
) -> DeferredTensor:
    """All of a cell, or with its shape, strides, offset and dtype, a view of it."""
    future = cell.future
    shape, strides, offset, dtype = layout or (future.shape, cell.strides, 0, future.dtype)
    size = extent(future.shape, cell.strides, future.dtype.itemsize)
    tensor: Any = make_wrapper_subclass(
        DeferredTensor, shape, strides, offset, dtype=dtype, device=future.device, storage_size=size
    )
    bindings._set_throw_on_mutable_data_ptr(tensor)
    tensor._shardwright_cell, tensor._shardwright_views = cell, views
    return cast(DeferredTensor, tensor)


def output_cell(task: Task, position: int) -> Cell:
    future = task.outputs[position]
    return Cell(future, strides_for(future, task.sizes.of(task.captured.outputs[position].strides)))


def strides_for(future: Future, eager: Strides) -> Strides:
    """Eager's strides, unless those belong to a slice or an expansion of something else."""
    return eager if is_dense(future.shape, eager) else dense_strides(future.shape)


def require_same_data(tensor: DeferredTensor, new: Tensor) -> None:
    """`x.data += y` assigns what `x` has already. Other memory would have to be parted from the views of the old."""
    same = isinstance(new, DeferredTensor) and new._shardwright_cell is tensor._shardwright_cell
    if not (same and cast(DeferredTensor, new)._shardwright_views == tensor._shardwright_views):
        raise Error(
            f"{user_line()}: this gives other memory to a tensor of a prepared model. Write `x.data.copy_(new)`. "
            "To move or cast the model, call sw.gather on it first."
        )


def _present(cell: Cell) -> Cell:
    """Another function may have written to state, or gathered it, since the cell was last used."""
    if cell.home is not None and isinstance(cell.home.tensor, ShardedTensor):
        cell_of(cell.home.tensor)
    return _valid(cell)


def _valid(cell: Cell) -> Cell:
    if cell.home is not None and cell.home.stored is not None and isinstance(cell.home.tensor, ShardedTensor):
        require_valid(cell.home.tensor.shard)
    if cell.future.failure is not None:
        raise Error(f"{user_line()}: this tensor comes from a step that failed, with {cell.future.failure}")
    return cell


def _with_strides(values: Tensor, strides: Strides) -> Tensor:
    return copy_into(values.new_empty_strided(values.shape, strides), values)


def _viewed(base: Tensor, views: Sequence[ViewStep]) -> Tensor:
    return functools.reduce(lambda x, view: view(x), views, base)


def _memory_of(cell: Cell) -> Tensor | None:
    """The cell's plain memory, if its value is whole. That is a copy, since tasks may yet read the future."""
    if cell.home is not None:
        tensor: Any = cell.home.tensor
        return None if isinstance(tensor, ShardedTensor) else tensor.detach()
    if cell.plain is None and cell.future.is_whole:
        future = cell.future
        with plain_dispatch():
            cell.plain = _with_strides(cast(Tensor, future.tensor), cell.strides)
        cell.future = Future(future.shape, future.dtype, future.device)
    return cell.plain


def plain_of(tensor: Tensor) -> Tensor | None:
    """The plain tensor that a deferred one has become, if it has. Writes to either show in both."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    memory = _memory_of(tensor._shardwright_cell)
    return None if memory is None else _viewed(memory, tensor._shardwright_views)


def _whole_of(cell: Cell) -> Tensor:
    """Collective, if the value is not whole yet. State stays sharded, and gives a copy."""
    with QUEUE.lock:
        if (memory := _memory_of(cell)) is not None:
            return memory
        QUEUE.run(whole=[] if cell.home else [_present(cell).future])
        if (memory := _memory_of(_present(cell))) is not None:
            return memory
        with plain_dispatch():
            values = gathered(cell.future)
            values = values if values.stride() == cell.strides else _with_strides(values, cell.strides)
        if cell.home is None:
            cell.plain, cell.future = values, Future(cell.future.shape, values.dtype, values.device)
        return values


def read(tensor: Tensor) -> Tensor:
    """Collective, if the values are not whole yet. They are not to be written to."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    return _viewed(_whole_of(tensor._shardwright_cell), tensor._shardwright_views)


def in_memory(tensor: DeferredTensor) -> Tensor:
    """Like `read`, for a caller that may write."""
    home = tensor._shardwright_cell.home
    if home is not None and isinstance(home.tensor, ShardedTensor):
        raise Error(f"{user_line()}: this needs the memory of a tensor, but {home.tensor._refusal()}")
    return read(tensor)


def cell_for(tensor: Tensor) -> Cell | None:
    """A cell whose whole value is the tensor's. None for a plain tensor, or one that has become plain."""
    if isinstance(tensor, ShardedTensor):
        return _valid(cell_of(tensor))
    if not isinstance(tensor, DeferredTensor) or _memory_of(tensor._shardwright_cell) is not None:
        return None
    if tensor._shardwright_views:
        return cell_for(_dispatch(aten.clone.default, (tensor,), {}))
    return _present(tensor._shardwright_cell)


def require_writable(cell: Cell) -> None:
    if cell.is_aliased:
        raise Error(
            f"{user_line()}: this writes to a tensor that shares memory with another input or output of a prepared "
            "module. Write to its clone()."
        )


def _dispatch(op: OpOverload, args: Any, kwargs: Any) -> Any:
    if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):  # Inference mode leaves these whole.
        return _decomposed(op, args, kwargs)
    if torch.Tag.inplace_view in op.tags:
        return _view_in_place(op, args, kwargs)
    tensors = tensors_in([args, kwargs])
    cells = [x._shardwright_cell for x in tensors if isinstance(x, DeferredTensor)]
    for position, name in schema_of(op).targets:
        for target in tensors_in(args[position] if position < len(args) else kwargs[name]):
            if isinstance(target, DeferredTensor):
                require_writable(target._shardwright_cell)
    if all(_memory_of(cell) is not None for cell in cells):
        return _run_eagerly(op, args, kwargs)
    if op.is_view and len(tensors) == 1:
        return _view(op, args, kwargs)
    QUEUE.make_room()
    task = _OpRecorder(op, args, kwargs, tensors) if _can_defer(op, kwargs, tensors) else None
    return task.record() if task and task.capture() else _run_eagerly(op, args, kwargs)


def _decomposed(op: OpOverload, args: Any, kwargs: Any) -> Any:
    if op is aten._has_compatible_shallow_copy_type.default:
        raise Error(
            f"{user_line()}: this makes a prepared model's tensor the data of another. Write `x.data.copy_(new)`."
        )
    return op.decompose(*args, **kwargs)


def _can_defer(op: OpOverload, kwargs: Any, tensors: Sequence[Tensor]) -> bool:
    is_indexing = op is aten.index.Tensor and all(x.dtype not in (torch.bool, torch.uint8) for x in tensors[1:])
    if "c10d" in op.namespace or op.is_view or not (is_indexing or _NEEDS_VALUES.isdisjoint(op.tags)):
        return False
    if schema_of(op).random and is_checkpointed():  # The second pass may find the operands whole, and draw eagerly.
        return False
    devices = {x.device for x in tensors if x.dim() or not x.is_cpu} or {tensors[0].device}
    is_plain = all(type(x) is DeferredTensor or not (unsupported_kind(x) or x.is_meta) for x in tensors)
    return is_plain and {kwargs.get("device") or next(iter(devices))} == devices and kwargs.get("generator") is None


def _run_eagerly(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """State is written by way of a whole copy, which a task then stores."""
    copies: dict[Cell, Tensor] = {}
    given: dict[int, Tensor] = {}
    values = []

    def whole(thing: Any) -> Any:
        if not isinstance(thing, DeferredTensor):
            return thing
        if (cell := thing._shardwright_cell) not in copies:
            copies[cell] = _whole_of(cell)
        values.append(_viewed(copies[cell], thing._shardwright_views))
        given[id(values[-1])] = thing
        return values[-1]

    result = op(*map_leaves(whole, args), **map_leaves(whole, kwargs))
    is_opaque = "c10d" in op.namespace  # Their schemas do not say what they overwrite.
    written = [
        args[n] if n < len(args) else kwargs.get(name) for n, name in (*schema_of(op).targets, *schema_of(op).updated)
    ]
    for tensor in (
        x for x in tensors_in(args if is_opaque or op.is_view else written) if isinstance(x, DeferredTensor)
    ):
        cell = tensor._shardwright_cell
        if _memory_of(cell) is None and (is_opaque or op.is_view):
            in_memory(tensor)
        elif _memory_of(cell) is None:
            _dispatch(aten.copy_.default, (deferred(cell), copies[cell]), {})
    if any(value.shape != given[id(value)].shape for value in values):
        raise Error(f"{user_line()}: this resizes a tensor of a prepared model. Make a new one instead.")
    if op.is_view or not written:
        return result
    return (
        given.get(id(result), result)
        if isinstance(result, Tensor)
        else map_leaves(lambda x: given.get(id(x), x), result)
    )


def _frozen(thing: Any) -> Any:
    return tuple(map(_frozen, thing)) if isinstance(thing, list | tuple) else thing


@functools.lru_cache(maxsize=4096)
def _layouts_of(view: ViewStep, shape: Shape, strides: Strides, offset: int, dtype: torch.dtype, size: int) -> Any:
    with plain_dispatch():
        base = torch.empty(size, dtype=torch.uint8, device="meta").view(dtype).as_strided(shape, strides, offset)
        made = view(base)
    layouts = [(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype) for x in tensors_in(made)]
    return layouts[0] if isinstance(made, Tensor) else layouts


def _view(op: OpOverload, args: Any, kwargs: Any) -> Any:
    base: DeferredTensor = args[0]
    cell, views = base._shardwright_cell, base._shardwright_views
    own = tuple(base.shape), base.stride(), int(base.storage_offset()), base.dtype
    view = ViewStep(op, _frozen(args[1:]), _frozen(list(kwargs.items())))
    with torch.inference_mode(base.is_inference()):
        if op in _SAME_VIEW:
            return deferred(cell, views, own)
        made = _layouts_of(view, *own, cell.future.nbytes)
        if isinstance(made, list):
            return [deferred(cell, (*views, view._replace(part=part)), x) for part, x in enumerate(made)]
        return deferred(cell, (*views, view), made)


def _view_in_place(op: OpOverload, args: Any, kwargs: Any) -> Any:
    name, tensor = op.overloadpacket.__name__.removesuffix("_"), args[0]
    twin = getattr(getattr(aten, name), op._overloadname if name != "transpose" else "int", None)
    if not (isinstance(tensor, DeferredTensor) and twin and twin.is_view) or tensor._shardwright_cell.home:
        raise Error(f"{user_line()}: {name}_() cannot change the layout of a prepared model's tensor. Make a new one.")
    view = _view(twin, args, kwargs)
    with no_dispatch():
        aten.as_strided_.default(tensor, view.shape, view.stride(), view.storage_offset())
    tensor._shardwright_views = view._shardwright_views
    return tensor


class _OpRecorder:
    """Makes a task of an op. Its bases are the cells of its deferred operands, and its plain operands."""

    def __init__(self, op: OpOverload, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> None:
        self.op, self.args, self.kwargs, self.line = op, args, kwargs, user_line()
        self.bases: list[Cell | Tensor] = []
        self.operands: dict[int, TensorArgument] = {}
        positions: dict[int, int] = {}
        for tensor in tensors:
            plain, views = plain_of(tensor), getattr(tensor, "_shardwright_views", ())
            base = _present(cast(DeferredTensor, tensor)._shardwright_cell) if plain is None else plain
            if (position := positions.setdefault(id(base), len(self.bases))) == len(self.bases):
                self.bases.append(base)
            self.operands[id(tensor)] = TensorArgument(position, views if plain is None else ())
        self.is_floating = kwargs.get("dtype") is None and all(x.is_floating_point() for x in tensors)
        self.futures = [base.future for base in self.bases if isinstance(base, Cell)]
        self.device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)

    def _may_vary(self) -> Callable[[int], bool]:
        """Guesses which sizes follow those of the batch. A wrong guess costs a compilation, and changes no result."""
        varying = {x.shape[dim] for x in self.futures for dim in x.varying}
        fixed = {size for x in self.futures for size in x.shape} - varying
        varies = bool(varying) or (QUEUE.sizes_vary and (not fixed or current_autograd_node() is not None))
        return lambda size: varies and size > 1 and size not in fixed

    def _grown(self, position: int, shape: Shape) -> Sequence[int]:
        """The dimensions in which an operand has outgrown this line's first, as a generated sequence does."""
        first = _first_shapes(self.line, self.op, position).setdefault(len(shape), shape)
        return [dim for dim, size in enumerate(shape) if size > max(first[dim], 1)]

    def capture(self) -> bool:
        """Whether the op can be captured. If it is the user who is wrong, it is for the eager op to say so."""
        may_vary, self.layouts = self._may_vary(), list[BaseLayout]()
        for position, base in enumerate(self.bases):
            if isinstance(base, Cell):
                grown = self._grown(position, base.future.shape) if self.op is aten.cat.default else ()
                varying = tuple(sorted(dim for dim in {*base.future.varying, *grown} if base.future.shape[dim] > 1))
                self.layouts.append(BaseLayout(base.future.shape, base.strides, base.future.dtype, varying))
            else:
                shape = tuple(base.shape)
                grown = self._grown(position, shape)
                varying = tuple(n for n, size in enumerate(shape) if may_vary(size) or n in grown)
                strides = base.stride() if is_dense(shape, base.stride()) else dense_strides(shape)
                self.layouts.append(BaseLayout(shape, strides, base.dtype, varying))
        self.builder = builder = OperationBuilder(self.operands, may_vary, self.is_floating)
        self.operation = builder.build(self.op, self.args, self.kwargs.items())
        try:
            self.found = captured_op(
                self.operation, tuple(self.layouts), builder.numbers, tuple(builder.sizes), self.device
            )
        except Exception:
            return False
        return True

    def record(self) -> Any:
        (captured, sizes), numbers = self.found
        inputs: list[Future | None] = [x.future if isinstance(x, Cell) else Future.of(x) for x in self.bases]
        inputs += [None] * len(self.builder.sizes) + [*map(Future.of, captured.constants)]
        engine = QUEUE.engine or next(x.engine for x in self.futures if x.engine)
        seed = SharedSeed(int(draw_seed())) if captured.random else None
        phase = QUEUE.phase if current_autograd_node() is None else Phase.BACKWARD
        task = Task(TaskKind.OP, engine, captured, sizes, inputs, numbers, seed, self.line, phase).with_outputs()
        for future in task.outputs:
            future.device = self.device
        updates = captured.program.updates
        if seed is None:
            task.run_eagerly = functools.partial(
                _replay, self.operation, self.layouts, self.builder.numbers, self.builder.sizes, [*updates.values()]
            )
        QUEUE.add(task)
        results = [deferred(output_cell(task, position)) for position in range(len(captured.outputs))]
        store_updates(task, self.bases)
        if not returns_operands(self.op):
            return captured.result(FlatCall(cast(Any, None), [], numbers, sizes, results))
        targets = [self.args[n] if n < len(self.args) else self.kwargs[name] for n, name in schema_of(self.op).targets]
        count = len(self.op._schema.returns)
        return None if not count else targets[0] if count == 1 else tuple(targets)


@functools.lru_cache(maxsize=4096)
def _first_shapes(line: str, op: OpOverload, position: int) -> dict[int, Shape]:
    """By their ranks, the first shapes that an operand has had."""
    return {}


def _replay(
    operation: Operation,
    layouts: Sequence[BaseLayout],
    numbers: Any,
    sizes: Any,
    updated: Sequence[int],
    given: list[Tensor],
) -> list[Tensor]:
    bases = [_with_strides(x, layout.strides) for x, layout in zip(given, layouts, strict=False)]
    return [*tensors_in(operation(bases, numbers, sizes)), *map(bases.__getitem__, updated)]


def store_updates(task: Task, bases: Sequence[Cell | Tensor | None]) -> None:
    """For a task in the queue. Nothing would see a read of a plain tensor, so one that it overwrites has it run now."""
    plain = []
    for output, target in task.captured.program.updates.items():
        if isinstance(base := bases[target], Cell):
            task.write(base, task.outputs[output])
        elif base is not None:
            plain.append((base, Cell(task.outputs[output], dense_strides(base.shape))))
    for tensor, cell in plain:
        copy_into(tensor.detach(), _whole_of(cell))
