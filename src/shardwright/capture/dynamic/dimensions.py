"""Decides which dimensions of a call's tensors are symbolic: those that the user names, or those that have varied."""

from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from shardwright.capture.guards.frame import Frame
from shardwright.capture.introspection.sources import source_name
from shardwright.errors import Error
from shardwright.ir import Shape
from shardwright.ir.sizes import SizeSymbol

Dynamic = bool | Mapping[str, Mapping[int, int]] | None
"""The `dynamic=` option."""
_REMEMBERED = 16
_LEAST = 2
"""PyTorch treats the sizes 0 and 1 specially, so a call with those gets a program of its own."""


@dataclass(frozen=True)
class SymbolicDims:
    """The symbols of each tensor's dimensions, by the tensor's name, and the largest sizes that the user has given."""

    symbols: Mapping[str, Mapping[int, SizeSymbol]] = field(default_factory=dict)
    bounds: Mapping[tuple[str, int], int] = field(default_factory=dict)

    def bounded_symbols(self) -> list[tuple[SizeSymbol, int]]:
        named = ((self.symbols.get(name, {}).get(dim), most) for (name, dim), most in self.bounds.items())
        return [(symbol, most) for symbol, most in named if symbol is not None]


STATIC = SymbolicDims()


def check_dynamic(option: object) -> None:
    def is_valid(name: object, dims: object) -> bool:
        pairs = dims.items() if isinstance(dims, Mapping) else [(None, None)]
        return isinstance(name, str) and all(type(dim) is type(most) is int and most >= _LEAST for dim, most in pairs)

    entries = option.items() if isinstance(option, Mapping) else [(None, None)]
    if not (option is None or isinstance(option, bool) or all(is_valid(*entry) for entry in entries)):
        raise Error(
            "dynamic is None, True, False, or a dictionary that gives dimensions and their largest sizes, as in "
            f'{{"batch.input_ids": {{1: 4096}}}}, and is not {option!r}.'
        )


class ShapeHistory:
    """The shapes of the arguments of one function, in the calls that had to be captured."""

    def __init__(self, option: Dynamic) -> None:
        self._option = option
        self._calls: deque[dict[str, Shape]] = deque(maxlen=_REMEMBERED)
        self.has_given_up = option is False
        """Whether all sizes stay fixed."""

    def note(self, frame: Frame) -> None:
        if (shapes := _shapes_of(frame)) not in self._calls:
            self._calls.append(shapes)

    def symbolic_dims(self, frame: Frame) -> SymbolicDims:
        """Dimensions that have always been equal get one symbol. If they part, a new capture gives them two."""
        shapes = _shapes_of(frame)
        calls = [*self._calls, shapes]
        bounds = self._bounds(shapes)
        history = {
            (name, dim): tuple(call[name][dim] if len(call.get(name, ())) == len(shape) else size for call in calls)
            for name, shape in shapes.items()
            for dim, size in enumerate(shape)
        }
        chosen = {key for key, sizes in history.items() if len(set(sizes)) > 1}
        chosen |= {(name, other) for name, dim in chosen for other in _companions(dim, len(shapes[name]))}
        chosen |= bounds.keys()

        def likeness(key: tuple[str, int]) -> Hashable:
            """That two sizes are equal in one call is weak evidence, so they have to be in the same place too."""
            return history[key], key[1] if len(set(history[key])) == 1 else None

        alike = {*map(likeness, history if self._option is True else chosen)}
        known: dict[Hashable, SizeSymbol] = {}
        symbols: dict[str, dict[int, SizeSymbol]] = {}
        for (name, dim), sizes in history.items():
            if (like := likeness((name, dim))) in alike and sizes[-1] >= _LEAST:
                symbol = known.setdefault(like, SizeSymbol(f"s{len(known)}", sizes[-1], _LEAST))
                symbols.setdefault(name, {})[dim] = symbol
        return SymbolicDims(symbols, bounds)

    def _bounds(self, shapes: Mapping[str, Shape]) -> dict[tuple[str, int], int]:
        bounds = {}
        for name, dims in self._option.items() if isinstance(self._option, Mapping) else ():
            if name not in shapes and not any(name in call for call in self._calls):
                raise Error(f"dynamic has {name!r}, but the call's tensors are {', '.join(shapes) or 'none'}.")
            for dim, most in dims.items() if name in shapes else ():
                if not -(rank := len(shapes[name])) <= dim < rank:
                    raise Error(f"dynamic gives {name} dimension {dim}, but it has only {rank} dimensions.")
                bounds[name, dim % rank] = most
        return bounds


def _shapes_of(frame: Frame) -> dict[str, Shape]:
    return {source_name(frame.tensor_sources[at]): tuple(frame.tensors[at].shape) for at in frame.layout_entries}


def _companions(dim: int, rank: int) -> list[int]:
    """What usually varies if this does: the number of rows, and with one side of an image, the other."""
    return [0, *range(2, rank)] if dim >= 2 and rank >= 4 else [0]
