"""The verifier: checks that a program is well formed, and with `SHARDWRIGHT_VERIFY_IR=1` does so after every pass."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from shardwright.ir.op import Kind
from shardwright.ir.program import Program

P = ParamSpec("P")
R = TypeVar("R")


def verified(check: Callable[[R], None]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a pass. `check` raises `ValueError` if what the pass has made is ill formed."""

    def decorate(pass_: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(pass_)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            made = pass_(*args, **kwargs)
            if os.environ.get("SHARDWRIGHT_VERIFY_IR", "0") not in ("", "0"):
                try:
                    check(made)
                except ValueError as error:
                    raise AssertionError(f"after {pass_.__name__}: {error}") from error
            return made

        return run

    return decorate


def verify(program: Program) -> None:
    """Raises `ValueError` unless values are defined once and before use, and all types agree with the signatures."""
    defined = set(program.inputs)
    if len(defined) != len(program.inputs) or any(value.node or value.number is not None for value in defined):
        raise ValueError("the inputs must be distinct, and neither results nor literals")
    for position, node in enumerate(program.nodes):
        where = f"node {position}, {node.op}"
        if any(operand.number is None and operand not in defined for operand in node.operands):
            raise ValueError(f"{where}: reads a value that is not defined yet")
        if defined.intersection(node.results):
            raise ValueError(f"{where}: appears twice")
        try:
            _ = node.signature
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
        keeps_dtype = node.op.kind in (Kind.VIEW, Kind.REDUCTION, Kind.CONCATENATION)
        if keeps_dtype and any(operand.dtype != node.result.dtype for operand in node.operands):
            raise ValueError(f"{where}: changes the dtype")
        defined.update(node.results)
    if any(output.number is None and output not in defined for output in program.outputs):
        raise ValueError("an output is not defined")
    if len(set(program.updates.values())) != len(program.updates):
        raise ValueError("an input is updated twice")
    for output, target in program.updates.items():
        if program.outputs[output].type != program.inputs[target].type:
            raise ValueError(f"{program.inputs[target]} is updated with {program.outputs[output]}")
