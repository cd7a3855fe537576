"""Kernels as text, in no target's language."""

from collections.abc import Callable, Hashable

from shardwright.fuse.loop_ir import Buffer, Kernel, LoopNest, Scalar
from shardwright.ir import Index, Type
from shardwright.ir.index import Atom, Digit, Variable
from shardwright.ops.elementwise import Cast


def format_kernel(kernel: Kernel, name_of: Callable[[Buffer], str]) -> str:
    """The loop nest, after the ops that it holds and the reasons why it holds no more."""
    names: dict[Hashable, str] = {buffer: name_of(buffer) for buffer in kernel.reads + kernel.writes}
    names.update((buffer, f"scratch{number}") for number, buffer in enumerate(kernel.scratch))
    origins = (" ".join(filter(None, (n.origin.phase, n.origin.module, n.origin.line))) for n in kernel.nodes)
    lines = [f"from {origin}" for origin in dict.fromkeys(origins)]
    lines += [f"not fused: {refusal}" for refusal in kernel.refusals]
    lines.append(f"for row < {kernel.row.size}, in parallel:")
    lines += [f"  {names[buffer]}: {Type((buffer.size,), buffer.dtype)}" for buffer in kernel.scratch]
    for nest in kernel.nests:
        head = [f"  for {', '.join(f'{loop.name} < {loop.size}' for loop in nest.loops)}:"] if nest.loops else []
        lines += head + ["  " * (1 + len(head)) + line for line in _body(nest, names)]
    return "\n".join(lines)


def _body(nest: LoopNest, names: dict[Hashable, str]) -> list[str]:
    lines = []
    for scalar in nest.scalars:
        text = _scalar(scalar, names)
        names[scalar] = f"v{len(names)}" if scalar.op else text
        lines += [f"{names[scalar]} = {text}"] if scalar.op else []
    for store in nest.stores:
        sign = {None: "=", "sum": "+="}.get(store.reduction, f"{store.reduction}=")
        lines.append(f"{names[store.buffer]}[{_index(store.address, names)}] {sign} {names[store.value]}")
    return lines


def _scalar(scalar: Scalar, names: dict[Hashable, str]) -> str:
    if scalar.index is not None:
        index = _index(scalar.index, names)
        return f"({index})" if scalar.buffer is None else f"{names[scalar.buffer]}[{index}]"
    if scalar.op is None:
        return repr(scalar.number)
    name = str(scalar.dtype).removeprefix("torch.") if isinstance(scalar.op, Cast) else scalar.op.name
    return f"{name}({', '.join(names[argument] for argument in scalar.arguments)})"


def _index(index: Index, names: dict[Hashable, str]) -> str:
    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Variable):
            return atom.name
        if isinstance(atom, Digit):
            return f"(({_index(atom.of, names)}) // {atom.unit} % {atom.size})"
        return names[atom.scalar]

    terms = [atom_text(atom) if step == 1 else f"{step} * {atom_text(atom)}" for atom, step in index.terms]
    return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms)
