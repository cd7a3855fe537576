"""`sw.load`: finds out what kind of files a path has, and loads them on all ranks or on none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint import pretrained, restoring
from shardwright.checkpoint.changes import Changes, listed
from shardwright.checkpoint.folder import METADATA, Checkpoint, is_checkpoint, local_path
from shardwright.cluster import join
from shardwright.errors import Error
from shardwright.runtime import ranks


def load(path: str | os.PathLike[str], /, **state: Any) -> dict[str, Any]:
    """Loads a checkpoint, or a Hugging Face folder, into the given objects, in place. Call it on all ranks.

    They may be split in any way, whole, or on the meta device. Returns the checkpoint's plain values, by name.
    Files that are damaged or do not match are refused before anything is changed.
    """
    join()
    ranks.roll_call("sw.load", [])

    def prepare() -> tuple[Changes, Any]:
        folder = local_path(path)
        try:
            changes = _changes(folder, state)
            for fill in changes.fills:
                fill.check()
        except OSError as error:
            raise Error(f"Could not read {error.filename or folder}: {error.strerror or error}.") from error
        return changes, (changes.identity, sorted(state))

    with torch.inference_mode(False), torch.no_grad():
        changes, told = ranks.together(prepare)
        for rank in (rank for rank, theirs in enumerate(told) if theirs != told[0]):
            raise Error(f"sw.load was given other files or other keywords on rank {rank} than on rank 0.")
        changes.carry_out()
    return changes.values


def _changes(path: Path, state: Mapping[str, Any]) -> Changes:
    if not path.exists():
        raise Error(
            f"There is nothing at {path}. sw.load takes a folder that sw.save wrote, or one with a model's safetensors "
            "files, such as huggingface_hub.snapshot_download gives."
        )
    if path.is_dir() and is_checkpoint(path):
        return restoring.changes_for(Checkpoint.open(path), state)
    files = pretrained.weight_files(path)
    if files:
        return pretrained.changes_for(path, files, state)
    inside = sorted(file.parent.name for file in path.glob(f"[!.]*/{METADATA}")) if path.is_dir() else []
    advice = f" Name one of the checkpoints in it: {listed(inside)}." if inside else ""
    raise Error(f"{path} is not a checkpoint of sw.save, and has no safetensors files. No pickles are read.{advice}")
