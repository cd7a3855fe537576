"""The back end of `torch.compile(model, backend="shardwright")`, which PyTorch finds by its entry point.

AOTAutograd differentiates each graph. The runs of ATen ops between those that PyTorch has to run are then compiled.
"""

import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from shardwright.capture.dispatch.schemas import leaves
from shardwright.errors import Error
from shardwright.frontends.captures import MOST_PROGRAMS
from shardwright.frontends.function import CompiledFunction
from shardwright.frontends.options import KernelArguments, KernelOptions, check_names, kernel_options
from shardwright.ops.lowering import aten
from shardwright.torch_internals import HigherOrderOperator, OpOverload, aot_autograd

Run = Callable[..., Sequence[Any]]
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_RAW = {aten.as_strided.default, aten.as_strided_scatter.default, aten.sym_storage_offset.default}
"""These count positions from the start of a tensor's memory, and not from its first element."""
_SHIFTED = {getattr(aten, f"{view}_scatter").default for view in ("slice", "select", "diagonal", "as_strided")}
_SHIFTED |= {aten.copy.default}
"""In PyTorch these give their operand's offset and gaps, which our results never have."""


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`options` are `backend`, `unfused` and `tune`, as for `sw.jit`."""
    if mode not in (None, "default"):
        raise Error(
            f"The shardwright back end has no mode {mode!r}. To time more kernels, pass options={{'tune': 30}}."
        )
    check_names("The shardwright back end", options or {}, KernelArguments)
    kernels = kernel_options(options or {})
    return differentiated(graph, examples, lambda subgraph: _BySize(subgraph, kernels))


class _BySize:
    """Kernels are made for fixed sizes. Once a subgraph has met many, PyTorch runs it for the further ones."""

    def __init__(self, subgraph: Run, options: KernelOptions) -> None:
        self._subgraph, self._compiled = subgraph, CompiledFunction(subgraph, (), None, None, options)
        self._sizes: set[Hashable] = set()

    def __call__(self, *arguments: object) -> Sequence[Any]:
        sizes = tuple((x.shape, x.stride()) for x in arguments if isinstance(x, torch.Tensor))
        if sizes not in self._sizes and len(self._sizes) >= MOST_PROGRAMS:
            warnings.warn(
                f"Shardwright has compiled a graph for {MOST_PROGRAMS} sizes, and runs further ones through PyTorch. "
                "Pad the inputs to a few sizes.",
                stacklevel=2,
            )
            return self._subgraph(*arguments)
        self._sizes.add(sizes)
        return self._compiled(*arguments)


def differentiated(graph: fx.GraphModule, examples: Sequence[Any], compile_: Callable[[Run], Run]) -> Any:
    """A function that means what `graph` means, forward and backward. `compile_` gets each subgraph of ATen ops."""

    def compiler(module: fx.GraphModule) -> fx.GraphModule:
        for nodes in _subgraphs(module.graph):
            _replace(module.graph, nodes, compile_)
        module.graph.lint()
        module.recompile()
        return module

    return aot_autograd(compiler)(graph, examples)


def _example(node: fx.Node) -> list[Any]:
    return leaves(node.meta.get("val"))


def _producer(node: fx.Node) -> Any:
    """The op, or for one of several results, the op that gives them."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    return _producer(source) if isinstance(source, fx.Node) else node.target


def _is_free(node: fx.Node) -> bool:
    """Views and arithmetic on sizes move no data, so they may be repeated on either side of a cut."""
    if node.op != "call_function" or node.is_impure() or _needs_values(node):
        return False
    op, results = _producer(node), _example(node)
    if isinstance(op, OpOverload) and (op.is_view or op is aten._unsafe_view.default):
        return True
    sizes = all(isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool) for result in results)
    return sizes and node.target is not operator.getitem


def _needs_values(node: fx.Node) -> bool:
    """Whether it is control flow, or reads values to give a number or a shape."""
    op = _producer(node)
    if isinstance(op, HigherOrderOperator) or node.meta.get("unbacked_bindings"):
        return True
    if not isinstance(op, OpOverload) or not _VALUE_DEPENDENT & set(op.tags):
        return False
    if op is aten.index.Tensor:  # Its shape depends on values only with a mask.
        indexing: Any = node.args[1]
        return any(x is not None and x.meta["val"].dtype in (torch.bool, torch.uint8) for x in indexing)
    return True


def _is_compilable(node: fx.Node) -> bool:
    op = _producer(node)
    if not isinstance(op, OpOverload) or _needs_values(node) or op._schema.is_mutable:
        return False
    tensors = [x for other in (node, *node.all_input_nodes) for x in _example(other) if isinstance(x, torch.Tensor)]
    plain = all(x.layout is torch.strided and x.device.type != "meta" for x in tensors)
    return plain and any(isinstance(x, torch.Tensor) for x in _example(node))


def _subgraphs(graph: fx.Graph) -> list[list[fx.Node]]:
    """The runs of ops that compute, between those that PyTorch has to run."""
    subgraphs: list[list[fx.Node]] = [[]]
    raw = any(node.target in _RAW for node in graph.nodes)
    for node in graph.nodes:
        if node.op == "call_function" and not _is_free(node):
            if _is_compilable(node) and not (raw and node.target in _SHIFTED):
                subgraphs[-1].append(node)
            else:
                subgraphs.append([])
    return [nodes for nodes in subgraphs if nodes]


def _replace(graph: fx.Graph, computing: Sequence[fx.Node], compile_: Callable[[Run], Run]) -> None:
    """Puts one call in place of the `computing` nodes.

    The subgraph gets copies of the free nodes that it needs, and those that others need stay outside. So it takes and
    gives no views, and a result that is a view in eager code is the same view here.
    """
    inner, members = fx.Graph(), set(computing)
    copies: dict[fx.Node, fx.Node] = {}
    inputs: list[fx.Node] = []
    needed, pending = set(computing), list(computing)
    while pending:
        for node in pending.pop().all_input_nodes:
            if node not in needed:
                needed.add(node)
                pending += [node] if _is_free(node) and not _reads_memory(node, members) else []
    order = [node for node in graph.nodes if node in needed]
    for node in order:
        if node not in members and (not _is_free(node) or _reads_memory(node, members)):
            inputs.append(node)
            copies[node] = inner.placeholder(node.name)
    for node in order:
        if node not in copies:
            copies[node] = inner.node_copy(node, copies.__getitem__)
    for node in reversed(order):
        if node not in members and node not in inputs and set(node.users) <= members:
            members.add(node)
    outputs = [node for node in order if node in members and not set(node.users) <= members]
    inner.output([copies[node] for node in outputs])
    run = compile_(_Subgraph(fx.GraphModule(torch.nn.Module(), inner)))
    _call_in_place(graph, run, inputs, [node for node in order if node in members], outputs)


def _reads_memory(node: fx.Node, members: set[fx.Node]) -> bool:
    """Whether a free node looks past the elements of a tensor from outside, which capture cannot see."""
    raw = node.target in _RAW
    while raw and _is_free(node):
        node = node.all_input_nodes[0]
    return raw and node not in members


def _call_in_place(
    graph: fx.Graph, run: Run, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> None:
    def subgraph(*arguments: object) -> Sequence[Any]:
        return run(*(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments))

    # The call stands where the last node stood, so the free nodes that read the results move behind it.
    members, last = set(nodes), nodes[-1]
    behind: list[fx.Node] = []
    dependent = set(members)
    for node in graph.nodes:
        if node is last:
            break
        if node not in members and dependent.intersection(node.all_input_nodes):
            dependent.add(node)
            behind.append(node)
    anchor = last.next
    with graph.inserting_before(anchor):
        call = graph.call_function(subgraph, tuple(inputs))
        for position, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, position))
            result.meta = dict(node.meta)
            node.replace_all_uses_with(result, lambda user: user not in members)
    for node in behind:
        anchor.prepend(node)
    for node in reversed(nodes):
        graph.erase_node(node)


class _Subgraph:
    """It has no dictionary, so that no call's guard walks the graph."""

    __slots__ = ("_module",)

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module

    def __call__(self, *arguments: object) -> Sequence[Any]:
        results: Sequence[Any] = self._module.forward(*arguments)
        return results
