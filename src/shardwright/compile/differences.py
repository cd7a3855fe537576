"""How far a compiled step is from the eager one, beside how far rounding alone could take it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

Values = Mapping[str, torch.Tensor]

_MARGIN = 8
_SHOWN = 5


class Difference(NamedTuple):
    """Both numbers are norms, relative to what the step changed in the tensor, or to all of a new one."""

    name: str
    found: float
    allowed: float


@dataclass(frozen=True, repr=False)
class Verification:
    """It is true if the steps agree. The `differences` start with the worst, measured by what is allowed."""

    differences: tuple[Difference, ...]

    def __bool__(self) -> bool:
        return all(each.found <= each.allowed for each in self.differences)

    def __repr__(self) -> str:
        count, wrong = len(self.differences), sum(each.found > each.allowed for each in self.differences)
        verdict = f"DIFFERS from eager PyTorch in {wrong} of" if wrong else "matches eager PyTorch in all"
        rows = [f"  {each.found:10.1e}  {each.allowed:8.1e}  {each.name}" for each in self.differences[:_SHOWN]]
        return "\n".join([f"The compiled step {verdict} {count} values.", "  difference   allowed  worst", *rows])


def nudge_for(dtype: torch.dtype) -> float:
    """The last seventh of the digits: 11 units in the last place of a float32, and 2 of a bfloat16."""
    return float(torch.finfo(dtype).eps ** (6 / 7))


def nudged(values: torch.Tensor, amount: float, seed: int) -> torch.Tensor:
    """No value passes a whole number, so masks, labels and probabilities stay what they are."""
    if not values.is_floating_point():
        return values.clone()
    noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(values.device)
    wide = values.double()
    return (wide * (1 + amount * (2 * noise.double() - 1))).clamp(wide.floor(), wide.ceil()).to(values.dtype)


def change(after: torch.Tensor, before: torch.Tensor | None) -> torch.Tensor:
    wide = after.detach().to(torch.complex128 if after.is_complex() else torch.float64)
    return wide if before is None or before.shape != after.shape else wide - before.to(wide).nan_to_num(0, 0, 0)


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """A NaN or an infinity is at no distance from its like, and infinitely far from all else."""
    second = second.to(first.device)
    alike = (first == second) | (first.isnan() & second.isnan())
    norm = float(torch.linalg.vector_norm(torch.where(alike, 0, first - second)))
    return math.inf if math.isnan(norm) else norm


def judge(ours: Values, eager: Values, before: Values, noise: Mapping[str, float], nudge: float) -> Verification:
    """`noise` is how far each of eager's changes moves when all inputs are nudged, at most by `nudge` of their size."""
    differences = []
    for name in {**eager, **ours}:
        if name not in ours or name not in eager:
            differences.append(Difference(f"{name} (only {'compiled' if name in ours else 'eager'})", math.inf, 0.0))
        elif (ours[name].shape, ours[name].dtype) != (eager[name].shape, eager[name].dtype):
            differences.append(Difference(f"{name} (another shape or dtype)", math.inf, 0.0))
        else:
            exact, is_rounded = change(eager[name], None), eager[name].is_floating_point() or eager[name].is_complex()
            last_place = torch.finfo(eager[name].dtype).eps * _size(exact) if is_rounded else 0.0
            moved = _size(change(eager[name], before.get(name)))
            spread = noise.get(name, 0.0) if math.isfinite(noise.get(name, 0.0)) else 0.0
            allowed = _MARGIN * (spread + nudge * moved * is_rounded) + 2 * last_place
            scale = moved or _size(exact) or 1.0
            differences.append(Difference(name, distance(exact, change(ours[name], None)) / scale, allowed / scale))
    return Verification(tuple(sorted(differences, key=lambda each: -each.found / (each.allowed or math.ulp(0)))))


def _size(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values.nan_to_num(0, 0, 0)))
