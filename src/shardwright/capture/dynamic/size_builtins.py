"""Stand-ins for the built-in functions that would fix a symbolic size, or guard on more than the step needs."""

import functools
import math
from collections.abc import Callable
from typing import Any

from shardwright.capture.dynamic.device_scalars import DeviceScalar
from shardwright.capture.dynamic.host_scalars import Symbol, proxy, symbol_of
from shardwright.capture.dynamic.size_env import SizeNode
from shardwright.ir.sizes import derived, is_known_at_most
from shardwright.torch_internals import FakeTensor


def _length(thing: Any) -> Any:
    return thing.shape[0] if isinstance(thing, FakeTensor) and thing.dim() else len(thing)


def _converted(kind: type, *args: Any, **options: Any) -> Any:
    if len(args) == 1 and not options and type(args[0]) is FakeTensor and args[0].dim() == 0:
        args = (args[0].item(),)
    node = symbol_of(args[0]) if len(args) == 1 and not options else None
    if isinstance(node, DeviceScalar) and kind in (float, type(node.hint)):
        return args[0] if type(node.hint) is kind else proxy(node.tape.apply(float, node))
    if kind is int and type(node) is Symbol and node in node.tape.quotients:
        return math.trunc(args[0])
    if type(node) is not SizeNode:
        return kind(*args, **options)
    return args[0] if kind is int else proxy(node.tape.apply(float, node))


def _extreme(function: Any, *args: Any, **options: Any) -> Any:
    """The smaller side of an image is one size, whichever side that is."""
    given = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
    nodes = [*map(symbol_of, given)]
    varying = [node for node in nodes if isinstance(node, Symbol) and node.depends_on_values]
    if varying and len(nodes) == 2 and not options and all(isinstance(x, Symbol | int | float) for x in nodes):
        return proxy(varying[0].tape.apply(function, *nodes))
    if options or [*map(type, nodes)] != [SizeNode, SizeNode]:
        return function(*args, **options)
    first, second = (node.size for node in nodes)
    if is_known_at_most(first, second) or is_known_at_most(second, first):
        return function(*args)
    return proxy(nodes[0].env.node(derived(function, (first, second), f"{function.__name__}({first},{second})", None)))


SIZE_BUILTINS: dict[object, Callable[..., Any]] = {
    len: _length,
    **{kind: functools.partial(_converted, kind) for kind in (int, float)},
    **{function: functools.partial(_extreme, function) for function in (min, max)},
}
