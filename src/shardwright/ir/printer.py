"""Programs as text."""

from collections.abc import Callable

from shardwright.ir.program import Origin, Program, Value


def format_program(program: Program, note: Callable[[Value], str] = lambda _: "", origins: bool = True) -> str:
    """One line for each input and node. `note` adds to the type of each value."""
    names: dict[Value, str] = {}

    def define(value: Value) -> str:
        names[value] = f"%{len(names)}"
        return f"{names[value]}: {value.type}{note(value)}"

    def use(value: Value) -> str:
        return names[value] if value.number is None else repr(value.number)

    lines = [f"input {define(value)}" + (f"  # {value.name}" if origins else "") for value in program.inputs]
    origin = Origin()
    for node in program.nodes:
        if origins and node.origin != origin:
            origin = node.origin
            lines.append("# " + " ".join(filter(None, (origin.phase, origin.module, origin.line))))
        call = f"{node.op}({', '.join(map(use, node.operands))})"
        lines.append(f"{', '.join(map(define, node.results))} = {call}" if node.results else call)
    for position, output in enumerate(program.outputs):
        target = program.updates.get(position)
        lines.append(
            f"output {use(output)}" if target is None else f"update {use(program.inputs[target])} <- {use(output)}"
        )
    return "\n".join(lines)
