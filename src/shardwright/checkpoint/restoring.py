"""Plans the load of a checkpoint: matches it with the objects that it is to be loaded into."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardwright.checkpoint import stateful
from shardwright.checkpoint.chunks import StoredTensor
from shardwright.checkpoint.encoding import Tree, decode
from shardwright.checkpoint.folder import Checkpoint
from shardwright.checkpoint.initialisation import initialise
from shardwright.checkpoint.load_plan import CPU, LoadPlan, ObjectLoad, TensorLoad, listed, read_whole
from shardwright.cluster.group import Group
from shardwright.errors import Error
from shardwright.runtime.state.tensor import ShardedTensor, allow_sharded, guard_optimizer


def plan_restore(checkpoint: Checkpoint, state: Mapping[str, Any], group: Group) -> LoadPlan:
    restorer = _Restorer(checkpoint, state, group)
    for name, thing in state.items():
        restorer.add(name, thing)
    for name, entry in checkpoint.state.items():
        if entry["kind"] == "value":
            restorer.plan.values[name] = restorer.own_contents(name, entry)
    if restorer.resumes:
        restorer.add_generators()
    return restorer.plan


class _Restorer:
    def __init__(self, checkpoint: Checkpoint, state: Mapping[str, Any], group: Group) -> None:
        self.checkpoint, self.state, self.plan = checkpoint, state, LoadPlan(checkpoint.identity)
        self.group = group
        optimizers = {name for name, entry in checkpoint.state.items() if entry["kind"] == "optimizer"}
        self.resumes = bool(optimizers & state.keys() if optimizers else state)
        """Whether the run goes on. One that takes only the weights keeps its own seed and gradients."""
        self._loaded: dict[int, tuple[str, StoredTensor]] = {}

    def add(self, name: str, thing: Any) -> None:
        entry, kind = self.checkpoint.state.get(name), stateful.kind_of(thing)
        if entry is None:
            raise self._mismatch(f"it has no {name}, only {listed(self.checkpoint.state, 20)}")
        if isinstance(thing, torch.Tensor) and entry["kind"] in ("value", "parameter"):
            self._load_tensor(name, thing, self._stored(self._of_rank(entry)))
            self._add_gradients(name, {"": thing} if thing.is_leaf else {}, entry)
        elif kind != entry["kind"] or (kind == "optimizer" and type(thing).__name__ != entry["class"]):
            raise self._other_class(name, thing)
        elif kind == "module":
            self._add_module(name, thing, entry)
        elif kind == "optimizer":
            self._add_optimizer(name, thing, entry)
        elif kind == "object":
            self._add_object(name, thing, self.own_contents(name, entry))
        elif isinstance(thing, dict | list):
            if not isinstance(self._stored(entry["contents"]), dict if isinstance(thing, dict) else list):
                raise self._other_class(name, thing)
            self.plan.assignments.append(lambda: _replace_contents(thing, self.plan.values[name]))

    def own_contents(self, name: str, entry: Mapping[str, Any]) -> Any:
        saved, size = self.checkpoint.ranks, self.group.size
        if "others" in entry and saved != size:
            self.plan.notes.append(
                f"{name} differed among the {saved} ranks that saved it. Now that there are {size}, each gets rank 0's."
            )
        return self._read(self._of_rank(entry))

    def add_generators(self) -> None:
        """Generators that differed stay different: a rank that is new then keeps its own."""
        rank = self.group.rank
        for name, generator in stateful.global_generators().items():
            entry = self.checkpoint.random.get(name)
            if entry and (rank < self.checkpoint.ranks or "others" not in entry):
                saved = self._read(entry.get("others", {}).get(str(rank), entry["contents"]))
                self.plan.object_loads.append(_object_load(f"The {name} generator", generator, saved))

    def _add_object(self, name: str, thing: object, saved: object) -> None:
        access = stateful.access_to(thing)
        assert access is not None
        if type(thing).__name__ != self.checkpoint.state[name]["class"]:  # It may only have been renamed.
            current = access.get()
            if not (isinstance(current, dict) and isinstance(saved, dict) and current.keys() == saved.keys()):
                raise self._other_class(name, thing)
        self.plan.object_loads.append(_object_load(name, thing, saved))

    def _add_module(self, name: str, module: torch.nn.Module, entry: Mapping[str, Any]) -> None:
        contents, saved = module.state_dict(keep_vars=True), self._stored(entry["contents"])
        absent = [f"{name}.{key}" for key in contents if key not in saved]
        extra = [f"{name}.{key}" for key in saved if key not in contents]
        if absent or extra:
            problems = [f"it lacks {listed(absent)}"] * bool(absent) + [f"it also has {listed(extra)}"] * bool(extra)
            raise self._mismatch("; ".join(problems))
        own = set(map(id, stateful.own_tensors(module).values()))
        for key, value in contents.items():
            if id(value) in own:
                self._load_tensor(f"{name}.{key}", value, saved[key])
        computed = {key: value for key, value in contents.items() if id(value) not in own}
        if computed:  # Extra state, or what a hook made. Only the module knows where that goes.

            def put(values: Mapping[str, Any]) -> None:
                versioned = OrderedDict(values)
                vars(versioned).update(vars(contents))
                module.load_state_dict(versioned, strict=False)

            new, old = _map_stored(_read_stored, {key: saved[key] for key in computed}), copy.deepcopy(computed)
            self.plan.object_loads.append(ObjectLoad(name, lambda: put(new), lambda: put(old)))
        buffers = self._stored(entry["buffers"])
        for key, buffer in stateful.transient_buffers(module, contents).items():
            is_lost = buffer.is_meta or (isinstance(buffer, ShardedTensor) and not buffer.shard.valid)
            if is_lost and key in buffers and _fits(buffer, buffers[key]):
                self._load_tensor(f"{name}.{key}", buffer, buffers[key], may_split=False)
        self.plan.loads += initialise(name, module, loaded=self._loaded.keys())
        self._add_gradients(name, dict(module.named_parameters()), entry)

    def _add_gradients(self, name: str, parameters: Mapping[str, torch.Tensor], entry: Mapping[str, Any]) -> None:
        saved = self._stored(entry.get("gradients", {})) if self.resumes else {}
        for key, parameter in parameters.items():
            old, new = parameter.grad, None
            if key in saved:
                new = self._reused(f"{name}.{key}".rstrip(".") + ".grad", old, saved[key], parameter)
            if self.resumes or (isinstance(old, ShardedTensor) and not old.shard.valid):
                self.plan.assignments.append(functools.partial(setattr, parameter, "grad", new))

    def _add_optimizer(self, name: str, optimizer: torch.optim.Optimizer, entry: Mapping[str, Any]) -> None:
        saved = self._stored(entry["contents"])
        saved_state, state = saved.pop("state"), {}
        for label, parameter, group in self._pair_parameters(name, optimizer, saved["param_groups"], entry["shapes"]):
            if label in saved_state:
                state[parameter] = dict(saved_state.pop(label))
                for key, value in state[parameter].items():
                    # PyTorch's optimizers keep their counters on the host.
                    counts = (parameter.dim() or key == "step") and not (group.get("fused") or group.get("capturable"))
                    old, where = optimizer.state.get(parameter, {}).get(key), f"{name}.state[{label}].{key}"
                    state[parameter][key] = _map_stored(
                        functools.partial(self._reused, where, old, like=parameter, scalar_on_host=bool(counts)),
                        value,
                    )
        # The tensors go around `load_state_dict`, which would cast them to their parameters' dtypes.
        rest, before = _map_stored(_read_stored, {**saved, "state": saved_state}), dict(vars(optimizer))
        for group, current in zip(rest["param_groups"], optimizer.param_groups, strict=True):
            group.pop("param_names", None)  # They are in the saved order.
            for key, value in current.items():
                if isinstance(value, torch.Tensor) and value.is_cuda and isinstance(group.get(key), torch.Tensor):
                    group[key] = group[key].to(value.device)

        def put() -> None:
            with allow_sharded(optimizer):
                optimizer.load_state_dict(rest)

        def attach() -> None:
            optimizer.state.update(state)
            if self.group.size > 1:
                guard_optimizer(optimizer)

        self.plan.object_loads.append(ObjectLoad(name, put, lambda: vars(optimizer).update(before)))
        self.plan.assignments.append(attach)

    def _pair_parameters(
        self, name: str, optimizer: torch.optim.Optimizer, groups: Sequence[Any], shapes: Sequence[Any]
    ) -> list[tuple[str | int, torch.Tensor, Mapping[str, Any]]]:
        """Each parameter's label in the checkpoint, and its saved group. By name, if both sides have names."""
        sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (optimizer.param_groups, groups))
        if sizes != saved_sizes:
            raise self._mismatch(f"{name} has groups of {sizes} parameters, but was saved with {saved_sizes}")
        labels = [label for group in groups for label in group["params"]]
        saved_groups = [group for group in groups for _ in group["params"]]
        places = {label: place for place, label in enumerate(labels)}
        names = stateful.parameter_names(optimizer, self.state) if all(isinstance(x, str) for x in labels) else None
        pairs = []
        for place, parameter in enumerate(stateful.parameters_of(optimizer)):
            label = names[place] if names else labels[place]
            if label not in places or saved_groups[places[label]] is not saved_groups[place]:
                raise self._mismatch(f"{name} has {label} in a group that was saved without it")
            if list(parameter.shape) != shapes[places[label]]:
                raise self._mismatch(
                    f"{name}'s parameter {label} is {list(parameter.shape)}, but was saved as {shapes[places[label]]}"
                )
            pairs.append((label, parameter, saved_groups[place]))
        return pairs

    def _load_tensor(self, name: str, tensor: torch.Tensor, stored: Any, may_split: bool = True) -> None:
        if not _fits(tensor, stored):
            saved = f"{stored.dtype}{list(stored.shape)}" if isinstance(stored, StoredTensor) else type(stored).__name__
            raise self._mismatch(f"{name} is {tensor.dtype}{list(tensor.shape)}, but was saved as {saved}")
        if id(tensor) not in self._loaded:
            self._loaded[id(tensor)] = name, stored
            self.plan.loads.append(TensorLoad(name, tensor, stored, may_split=may_split))
        elif self._loaded[id(tensor)][1] is not stored:
            raise self._mismatch(f"{self._loaded[id(tensor)][0]} and {name} are one tensor, but were saved as two")

    def _reused(
        self, name: str, old: Any, stored: StoredTensor, like: torch.Tensor, scalar_on_host: bool = False
    ) -> torch.Tensor:
        """The tensor for a parameter's gradient or optimizer state: the `old` one if that can take it, or a new one."""
        is_usable = _fits(old, stored) and id(old) not in self._loaded and not old.is_meta
        if is_usable and (isinstance(old, ShardedTensor) or 0 not in old.stride()):
            tensor: torch.Tensor = old
        else:
            tensor = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            strides = like.whole_strides if isinstance(like, ShardedTensor) else like.stride()
            if stored.shape == like.shape and 0 not in strides:
                tensor = torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device="meta")
        device = CPU if like.is_meta or (scalar_on_host and not stored.shape) else like.device
        self._loaded[id(tensor)] = name, stored
        self.plan.loads.append(TensorLoad(name, tensor, stored, device))
        return tensor

    def _of_rank(self, entry: Mapping[str, Any]) -> Tree:
        rank = self.group.rank if self.group.size == self.checkpoint.ranks else 0
        return entry.get("others", {}).get(str(rank), entry["contents"])

    def _stored(self, tree: Tree) -> Any:
        return decode(tree, self.checkpoint.tensors.__getitem__)

    def _read(self, tree: Tree) -> Any:
        return decode(tree, functools.cache(lambda key: _read_stored(self.checkpoint.tensors[key])))

    def _mismatch(self, problem: str) -> Error:
        return Error(f"The checkpoint {self.checkpoint.folder} does not match: {problem}. Nothing was loaded.")

    def _other_class(self, name: str, thing: object) -> Error:
        saved = self.checkpoint.state[name]["class"]
        return self._mismatch(f"{name} is of class {type(thing).__name__}, but was saved from one of class {saved}")


def _fits(tensor: Any, stored: Any) -> bool:
    are_tensors = isinstance(tensor, torch.Tensor) and isinstance(stored, StoredTensor)
    return are_tensors and (tensor.shape, tensor.dtype) == (stored.shape, stored.dtype)


def _read_stored(stored: StoredTensor) -> torch.Tensor:
    return read_whole(stored, stored.shape, stored.dtype)


def _map_stored(function: Callable[[StoredTensor], Any], value: object) -> Any:
    if isinstance(value, dict):
        return type(value)({key: _map_stored(function, item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_map_stored(function, item) for item in value)
    return function(value) if isinstance(value, StoredTensor) else value


def _object_load(name: str, thing: object, saved: object) -> ObjectLoad:
    access = stateful.access_to(thing)
    assert access is not None
    old = copy.deepcopy(access.get())
    return ObjectLoad(name, lambda: access.set(saved), lambda: access.set(old))


def _replace_contents(container: dict[Any, Any] | list[Any], new: Any) -> None:
    container.clear()
    container.update(new) if isinstance(container, dict) else container.extend(new)
