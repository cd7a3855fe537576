"""What transformers does to weights on their way from the files: it renames, converts and casts them."""

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright.checkpoint.changes import listed
from shardwright.checkpoint.weights import InFile, Weight
from shardwright.errors import Error
from shardwright.ir import Shape
from shardwright.sharding.boxes import whole
from shardwright.sharding.placement import Box


@dataclass(frozen=True)
class _Converted:
    """A tensor that transformers makes from several, or by cutting one. It is whole while it is being read."""

    key: str
    shape: Shape
    code: str
    convert: Callable[[], Mapping[str, torch.Tensor]]

    def check(self, wanted: Sequence[Box]) -> None:
        """The conversion has been tried on the meta device."""

    def pieces(self, wanted: Sequence[Box]) -> Iterator[tuple[Box, torch.Tensor]]:
        if wanted:
            yield whole(self.shape), self.convert()[self.key]


def converted(
    weights: Mapping[str, InFile], model: Any, wanted: dict[str, torch.Tensor]
) -> tuple[dict[str, Weight], list[Any]]:
    """The weights after the model's renamings and conversions, such as the stacking of experts, and the rules used."""
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Weight] = {}
    groups: dict[str, list[tuple[str, InFile]]] = {}
    for key in sorted(weights, key=library.dot_natural_key):
        new, pattern = library.rename_source_key(key, renamings, converters, prefix, wanted)
        if new not in wanted and key in wanted:
            new, pattern = library.rename_source_key(key, [], [], prefix, wanted)
        if pattern is None or new not in wanted:
            found[new] = weights[key]
        else:
            groups.setdefault(new, []).append((pattern, weights[key]))

    def convert(target: str, read: Callable[[InFile], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(by_pattern[groups[target][0][0]])
        for pattern, weight in groups[target]:
            converter.add_tensor(target, weight.key, pattern, functools.partial(read, weight))  # type: ignore[arg-type]
        made = converter.convert(target, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    for target, group in groups.items():
        try:
            shapes = convert(target, lambda weight: torch.empty(weight.shape, device="meta"))
        except Exception as error:
            sources = listed(weight.key for _, weight in group)
            raise Error(f"{target} cannot be made from {sources}, so nothing was loaded: {error}") from error
        real = functools.partial(convert, target, InFile.read)
        found |= {key: _Converted(key, tuple(x.shape), group[0][1].code, real) for key, x in shapes.items()}
    return found, [rule for rule in rules if rule.was_used()]


def wider_dtype(model: Any, key: str, tensor: torch.Tensor) -> torch.dtype | None:
    """A model in half precision may keep some weights in float32, which only `from_pretrained` sees to."""
    plan: dict[str, torch.dtype] = model._get_dtype_plan(tensor.dtype)
    return next((dtype for pattern, dtype in plan.items() if re.search(pattern.replace("*", ".*"), key)), None)
