"""Finds the modules, optimizers and state that a call can reach, under the names that a capture would give them."""

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from shardwright.capture import Frame, Role
from shardwright.capture.introspection.sources import Provenance, Source, source_name, state_at
from shardwright.capture.introspection.tensors import unsupported_kind
from shardwright.ir import State


class Reach(Frame):
    """It goes by the heuristic, so it may miss what the call uses, and may find what the call leaves alone."""

    def _visit_tensor(self, tensor: Tensor, path: Source, role: Role, region: Provenance) -> None:
        if unsupported_kind(tensor) is None:
            super()._visit_tensor(tensor, path, role, region)

    def named(self) -> dict[str, Module | Optimizer]:
        """Each module comes before its children."""
        paths = {id(scope.container): path for scope, path, _ in self.walked}
        found: dict[str, Module | Optimizer] = {}
        for thing in (x for x in self.objects if issubclass(type(x), Module | Optimizer) and id(vars(x)) in paths):
            name = source_name(paths[id(vars(thing))])
            found[f"{name} ({len(found)})" if name in found else name] = thing
        return found

    def state(self) -> list[tuple[Tensor, State]]:
        entries = zip(self.tensors, self.tensor_sources, self.roles, strict=True)
        return [(x, state_at(path, role, x)) for x, path, role in entries if role in (Role.STATE, Role.GRADIENT)]
