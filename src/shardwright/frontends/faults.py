"""Turns an exception of the compiler's own, in a stage after capture, into an error that a user can act on."""

import contextlib
import traceback
from collections.abc import Iterator

from shardwright.errors import Error
from shardwright.frontends.progress import announce
from shardwright.fuse import Kernel, LibraryCall
from shardwright.ir import Node

_NO_FAULTS = (Error, Warning, OSError, MemoryError)
"""These say what is wrong with the input or the machine. A warning is raised only if the user has asked for that."""


@contextlib.contextmanager
def stage(doing: str, function: str) -> Iterator[None]:
    """`doing` is the stage's name, such as "fusing". A slow call shows it."""
    announce(doing)
    try:
        yield
    except _NO_FAULTS:
        raise
    except Exception as error:
        node, near = _failing_node(error), ""
        if node is not None:
            module, line = node.origin.module, node.origin.line
            near = f", near the op {node.op.name}" + f" in {module}" * bool(module) + f" at {line}" * bool(line)
        raise Error(
            f"Shardwright failed while {doing} {function}{near} ({type(error).__name__}: {error}). This is a fault "
            "in Shardwright, and not in your program. Please report it with this traceback. Meanwhile, "
            f"{'write that line with other ops, or ' * bool(near)}set SHARDWRIGHT_DISABLE=1 to run the plain function."
        ) from error


def _failing_node(error: Exception) -> Node | None:
    """The node that the innermost frame with one was working on, so that no pass has to keep track of it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames[2:]):  # The first two are `stage` and its caller.
        code = frame.f_code
        for subject in map(frame.f_locals.get, [*code.co_varnames[: code.co_argcount], "node", "kernel"]):
            if isinstance(subject, Kernel) and subject.nodes:
                return subject.nodes[-1]
            if isinstance(subject, Node | LibraryCall):
                return subject if isinstance(subject, Node) else subject.node
    return None
