"""The settings beside a transformers model's weights. Those of its layers are compared, and the rest are taken."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint.load_plan import listed
from shardwright.checkpoint.pretrained.weights import CONFIG, read_json
from shardwright.errors import Error

GENERATION = "generation_config.json"
_NO_EFFECT = {
    *("_name_or_path", "architectures", "auto_map", "model_type", "transformers_version", "transformers_weights"),
    *("dtype", "use_cache", "return_dict", "output_attentions", "output_hidden_states", "gradient_checkpointing"),
}
"""They say where a model came from, or how the caller wants it run."""
_OF_THE_HEAD = {"id2label", "label2id", "problem_type"}
_OFTEN_UNSET = {"pad_token_id", "problem_type"}
"""Where a folder leaves these open, fine-tuning fills them in."""


def require_architecture(folder: Path, model: Any) -> None:
    """Architectures may have the same keys and shapes, and mean other things by them."""
    from transformers import CONFIG_MAPPING

    saved, ours = read_json(folder / CONFIG), model.config
    kinds = [part["model_type"] for part in (saved, *saved.values()) if isinstance(part, dict) and "model_type" in part]
    classes = tuple(CONFIG_MAPPING[kind] for kind in kinds if isinstance(kind, str) and kind in CONFIG_MAPPING)
    if saved.get("model_type") and ours.model_type not in kinds and not isinstance(ours, classes):
        raise Error(
            f"{folder} holds a model of type {saved['model_type']}, but {type(model).__name__} is of type "
            f"{ours.model_type}. Nothing was loaded."
        )


def saved_keys(folder: Path) -> set[str] | None:
    """The keys of the class that saved the folder, without its base model's prefix, if transformers has that class."""
    import transformers

    names = read_json(folder / CONFIG).get("architectures")
    kind: Any = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None
    model = _built(kind, _read(kind.config_class, folder))
    return model and {key.removeprefix(f"{model.base_model_prefix}.") for key in model.state_dict()}


def require_same_config(entry: Path, model: Any, has_other_head: bool) -> None:
    """Layers read their settings when they are built, so it is too late to take the folder's."""
    saved = _read(type(model.config), entry.parent)
    ignored = _NO_EFFECT | (_OF_THE_HEAD if has_other_head else set())
    found = list(_differences(saved.to_dict(), model.config.to_dict(), ignored))
    if found and (rebuilt := _built(type(model), saved)):  # A constructor may change its settings.
        found = list(_differences(rebuilt.config.to_dict(), model.config.to_dict(), ignored))
    if found:
        raise Error(
            f"{entry.with_name(CONFIG)} has other settings than the model: {listed(found)}. Build the model from "
            f"AutoConfig.from_pretrained of that folder. To keep your own settings, load {entry}. Nothing was loaded."
        )


def generation_config(folder: Path, model: Any) -> Any:
    """Older folders have these settings in config.json."""
    kind = type(model.generation_config)
    if (folder / GENERATION).exists():
        return _read(kind, folder)
    return _read(kind, folder, config_file_name=CONFIG, _from_model_config=True)


def _read(kind: Any, folder: Path, **options: Any) -> Any:
    try:
        return kind.from_pretrained(folder, local_files_only=True, **options)
    except Exception as error:
        raise Error(f"{kind.__name__} cannot be read from {folder}, so nothing was loaded: {error}") from error


def _built(kind: Any, config: Any) -> Any:
    """The model on the meta device, or None if its class needs more than a configuration."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return kind(copy.deepcopy(config))
    except Exception:
        return None


def _differences(
    saved: Mapping[Any, Any], ours: Mapping[Any, Any], ignored: set[str], within: str = ""
) -> Iterator[str]:
    for key, theirs in saved.items():
        own = ours.get(key)
        if key in ignored or _as_json(theirs) == _as_json(own) or (theirs is None and key in _OFTEN_UNSET):
            continue
        if isinstance(theirs, dict) and isinstance(own, dict) and "model_type" in theirs:
            yield from _differences(theirs, own, ignored, f"{within}{key}.")
        else:
            yield f"{within}{key} is {theirs!r:.100} there and {own!r:.100} here"


def _as_json(value: object) -> Any:
    """As it would come back from JSON."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value
