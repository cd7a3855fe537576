"""Prepares modules and optimizers as one loop, though a library hands them over at several times."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardwright.checkpoint.copies import shallow_copy
from shardwright.checkpoint.full_state import copy_to_save
from shardwright.cluster.group import WORLD
from shardwright.errors import Error
from shardwright.frontends.decorators import ParallelizeOptions
from shardwright.frontends.options import check_names
from shardwright.frontends.prepare import prepare
from shardwright.integrations.generators import follow_first_rank
from shardwright.runtime.state.deferral import settle
from shardwright.runtime.state.tensor import ShardedTensor

_RECORD = "preparation"
"""An attribute of a prepared thing's `zero_grad`, which the thing's copies do not get."""


class _Record(NamedTuple):
    """What `sw.prepare` did to one thing."""

    members: Sequence[object]
    options: Mapping[str, Any]
    plain: Mapping[str, Any]
    installed: Mapping[str, Any]


def checked_options(taker: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    check_names(taker, options or {}, ParallelizeOptions)
    if options and options.get("group") is not None:
        raise Error(f"{taker} runs on all ranks, so it takes no group.")
    return dict(options or {})


def prepare_together(things: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Collective. Those that are prepared already join the others, unless their methods have been wrapped since."""
    records = [_record_of(thing) for thing in things]
    if all(x and x.members is records[0].members and x.options == options for x in records):  # type: ignore[union-attr]
        return
    settle()
    members = [thing for thing in things if release(thing)]
    before = [dict(vars(thing)) for thing in members]
    if members:
        prepare(*members, **options)
    for thing, plain in zip(members, before, strict=True):
        installed = {name: x for name, x in vars(thing).items() if name not in plain or plain[name] is not x}
        if "zero_grad" in installed:
            replaced = {name: plain[name] for name in installed.keys() & plain.keys()}
            setattr(thing.zero_grad, _RECORD, _Record(members, options, replaced, installed))
        if isinstance(thing, torch.nn.Module) and hasattr(type(thing), "save_pretrained"):
            vars(thing).setdefault("save_pretrained", functools.partial(_save_pretrained, thing))
    follow_first_rank(WORLD)


def release(thing: object) -> bool:
    """Gives a thing its own methods back, and tells whether it has them now. Its state stays split."""
    if (record := _record_of(thing)) is None:
        return True
    own = vars(thing)
    if any(own.get(name) is not method for name, method in record.installed.items()):
        return False
    for name in record.installed:
        del own[name]
    own.update(record.plain)
    return True


def _record_of(thing: object) -> _Record | None:
    return getattr(vars(thing).get("zero_grad"), _RECORD, None)


def is_split(thing: torch.nn.Module | torch.optim.Optimizer) -> bool:
    if isinstance(thing, torch.nn.Module):
        return any(isinstance(x, ShardedTensor) for x in (*thing.parameters(), *thing.buffers()))
    return any(isinstance(x, ShardedTensor) for group in thing.param_groups for x in group["params"])


def whole_on_first_rank(model: torch.nn.Module) -> Any:
    """Collective, if the model is split. One that rank 0 alone can save."""
    if not is_split(model):
        return model
    return _with_own_settings(copy_to_save(model))


def _with_own_settings(clone: Any) -> Any:
    """Saving writes to the configuration, which has to stay alike on all ranks of the model that trains."""
    copies: dict[int, Any] = {}
    for own in (module.__dict__ for module in clone.modules()):
        own.pop("save_pretrained", None)
        own.update({name: copy.deepcopy(own[name], copies) for name in ("config", "generation_config") if name in own})
    return clone


def _save_pretrained(model: Any, /, *args: object, **kwargs: object) -> Any:
    """Collective, if the model is split and no `state_dict` is given. Rank 0 then writes."""
    if not is_split(model):
        return type(model).save_pretrained(model, *args, **kwargs)
    if kwargs.get("state_dict") is None:
        whole = whole_on_first_rank(model)
    else:
        whole = _with_own_settings(shallow_copy(model, lambda tensor: tensor))
    return None if WORLD.rank else type(model).save_pretrained(whole, *args, **kwargs)
