"""`sw.load`: finds out what kind of files a path has, and loads them on all ranks or on none."""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint import copies, kinds, pretrained, restoring, weights
from shardwright.checkpoint.changes import Changes, listed
from shardwright.checkpoint.folder import METADATA, Checkpoint, is_checkpoint, is_foreign, local_path
from shardwright.cluster import join
from shardwright.cluster.group import WORLD
from shardwright.errors import Error
from shardwright.runtime.state import distribute


def load(path: str | os.PathLike[str], /, **state: Any) -> dict[str, Any]:
    """Loads a checkpoint, a Hugging Face folder or a PEFT adapter into the given objects. Call it on all ranks.

    They are changed in place, and may be split in any way, whole, or on the meta device. Returns the checkpoint's plain
    values, by name. Files that are damaged or do not match are refused before anything is changed.
    """
    join()
    WORLD.handshake("sw.load", [])
    shares = distribute.shares_by_memory(WORLD) if WORLD.size > 1 else None

    def prepare() -> tuple[Changes, Any]:
        folder = local_path(path)
        try:
            changes = _changes(folder, state)
            changes.fills = [dataclasses.replace(fill, shares=shares) for fill in changes.fills]
            for fill in changes.fills:
                fill.check()
            changes.files = list(dict.fromkeys(changes.files))
            stamps = [copies.stamp(file) for file in changes.files]
        except OSError as error:
            raise Error(f"Could not read {error.filename or folder}: {error.strerror or error}.") from error
        return changes, ((changes.identity, sorted(state)), stamps)

    with torch.inference_mode(False), torch.no_grad():
        changes, told = WORLD.run_and_gather(prepare)
        calls, stamps = zip(*told, strict=True)
        for rank in (rank for rank, theirs in enumerate(calls) if theirs != calls[0]):
            raise Error(f"sw.load was given other files or other keywords on rank {rank} than on rank 0.")
        copies.require_same(changes.files, stamps)
        changes.carry_out(after_reading=lambda: copies.require_unchanged(changes.files, stamps[WORLD.rank]))
    distribute.trim_heap()
    return changes.values


def _changes(path: Path, state: Mapping[str, Any]) -> Changes:
    if not path.exists():
        raise Error(
            f"There is nothing at {path}. sw.load takes a folder that sw.save wrote, or one with a model's safetensors "
            "files, such as huggingface_hub.snapshot_download gives."
        )
    if path.name == METADATA:
        return restoring.changes_for(Checkpoint.open(path.parent), state)
    is_one_model = len(state) == 1 and isinstance(next(iter(state.values())), torch.nn.Module)
    if path.is_dir() and is_checkpoint(path):
        others = [name for name in weights.STANDARD_NAMES if (path / name).exists()]
        if not (others and is_one_model):
            return restoring.changes_for(Checkpoint.open(path), state)
        if not is_foreign(path):
            raise Error(
                f"{path} holds both a checkpoint of sw.save and {listed(others, 3)}, and either may be the older. "
                f"Load {path / METADATA} for the checkpoint, or name the file that holds or lists the weights."
            )
    is_adapter = path.name == weights.ADAPTER_WEIGHTS or (path / weights.ADAPTER_CONFIG).exists()
    entry = weights.entry_in(path) if path.is_dir() else path if weights.is_entry(path) else None
    if not is_adapter and (path / weights.ADAPTER_WEIGHTS).exists() and entry is None:
        raise Error(f"The adapter in {path} is incomplete: {weights.ADAPTER_CONFIG} is missing.")
    if entry is None and not is_adapter:
        inside = sorted(file.parent.name for file in path.glob(f"[!.]*/{METADATA}")) if path.is_dir() else []
        advice = f" Name one of the checkpoints in it: {listed(inside)}." if inside else ""
        raise Error(
            f"{path} is not a checkpoint of sw.save, and has no safetensors files. No pickles are read.{advice}"
        )
    if not is_one_model:
        raise Error(f"{path} holds one model's weights and nothing else. Load it as sw.load(path, model=model).")
    ((name, model),) = state.items()
    if entry and not is_adapter and not kinds.has_adapters(model):
        return pretrained.changes_for(entry, name, model, with_settings=path.is_dir())
    if importlib.util.find_spec("peft") is None:
        raise Error(f"{path} holds an adapter, which needs PEFT. Install it with `pip install peft`.")
    from shardwright.checkpoint.adapters import changes_for

    return changes_for(path, name, model)
