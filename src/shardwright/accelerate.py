"""Accelerate's `Accelerator`, which splits models and optimizers by a plan where the plain one would replicate them."""

import atexit
import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, InitProcessGroupKwargs, TorchDynamoPlugin, find_batch_size
from torch.utils.data import DataLoader, IterableDataset

from shardwright import checkpoint
from shardwright.capture.introspection.callers import module_of, user_line
from shardwright.cluster import join
from shardwright.cluster.group import WORLD
from shardwright.errors import Error
from shardwright.frontends.deferred.tensor import DeferredTensor, read
from shardwright.integrations.attributes import replaced
from shardwright.integrations.batches import with_global_batches
from shardwright.integrations.generators import follow_first_rank
from shardwright.integrations.loading import share_loading
from shardwright.integrations.preparation import checked_options, is_split, prepare_together, release
from shardwright.runtime.state.deferral import settle
from shardwright.runtime.state.distribute import gather
from shardwright.torch_internals import pytree

__all__ = ["Accelerator"]

_SHARDS = "shards"
"""The folder within a saved state that has the models and the optimizers."""
_OTHER_PARALLELISM = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM, DistributedType.XLA)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Every rank gets the global batch and whole results, so `gather` and `reduce` have nothing to add to them.

    `parallelize` has the options of `sw.prepare`. The other arguments are Accelerate's.
    """

    def __init__(self, *args: Any, parallelize: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._options = checked_options("parallelize", parallelize)
        self._is_preparing = self._has_combined = self._has_told_ranks = self._awaits_correction = False
        if not any(isinstance(x, InitProcessGroupKwargs) for x in kwargs.get("kwargs_handlers") or ()):
            join()
        if WORLD.size > 1 and not torch.cuda.is_available():
            kwargs["cpu"] = True  # Or else each rank would take itself for the only one.
        super().__init__(*args, **kwargs)
        if self.distributed_type in _OTHER_PARALLELISM or self.parallelism_config or self.fp8_enabled:
            raise Error(
                "Shardwright splits the model itself. Leave out DeepSpeed, FSDP, Megatron-LM, XLA, fp8 and any "
                "parallelism_config, also in the configuration of `accelerate launch`."
            )
        if self.state.num_processes != WORLD.size:
            raise Error(
                f"Accelerate was set up for {self.state.num_processes} processes, but there are {WORLD.size} ranks. "
                "Create the Accelerator before any PartialState, and launch with torchrun or `accelerate launch`."
            )

    @property
    def num_processes(self) -> int:
        """The number of ranks, by which scripts size their batches and schedules.

        Scripts also use it to correct what they have gathered or reduced, such as a loss over a count of tokens. That
        has come from one process, so from then on this is 1. With `split_batches` it always is.
        """
        count = 1 if self._has_combined or self.split_batches else int(self.state.num_processes)
        if not module_of(sys._getframe(1).f_globals).startswith("accelerate."):
            self._has_told_ranks, self._awaits_correction = self._has_told_ranks or count > 1, False
        return count

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self._awaits_correction:
            raise Error(
                f"{user_line()}: this loss may be scaled by an earlier value of accelerator.num_processes, to make up "
                "for a count that has been gathered. Here the loss is that of the whole batch already, so its "
                "gradients would be too large. Read accelerator.num_processes after the gather, or set split_batches."
            )
        super().backward(loss, **kwargs)

    @contextlib.contextmanager
    def _as_one_process(self) -> Iterator[None]:
        alone = {"distributed_type": DistributedType.NO, "num_processes": 1, "process_index": 0}
        with replaced(AcceleratorState(), **alone), replaced(PartialState(), **alone):
            yield

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        with replaced(self, _is_preparing=True):
            prepared = super().prepare(*args, device_placement=device_placement)
        if any(isinstance(x, torch.nn.Module | torch.optim.Optimizer) for x in args):
            self._split()
        return prepared

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        # Accelerate neither replicates a model that is only to be evaluated, nor compiles one without a back end.
        with replaced(self.state, dynamo_plugin=TorchDynamoPlugin(backend="no")):
            super().prepare_model(model, False if is_split(model) else device_placement, evaluation_mode=True)
        self._split()
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        prepared = super().prepare_optimizer(optimizer, False if is_split(optimizer) else device_placement)
        self._split()
        return prepared

    def _split(self) -> None:
        if not self._is_preparing:
            prepare_together(list(self._trained().values()), {"device": self.device} | self._options)
            for wrapper in self._optimizers:
                wrapper.__setstate__({})  # With a scaler it holds on to its optimizer's `step`.

    def _trained(self) -> dict[str, Any]:
        kinds = {"model": self._models, "optimizer": [wrapper.optimizer for wrapper in self._optimizers]}
        return {f"{kind}{n if n > 1 else ''}": x for kind, things in kinds.items() for n, x in enumerate(things, 1)}

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        if keep_fp32_wrapper or "_original_forward" not in vars(model):
            return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)
        release(model)
        unwrapped = super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)
        self._split()
        return unwrapped

    def prepare_data_loader(
        self, data_loader: DataLoader[Any], device_placement: bool | None = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader)
        loader = with_global_batches(data_loader, 1 if self.split_batches else WORLD.size)
        is_dispatched = self.dispatch_batches is not False and isinstance(loader.dataset, IterableDataset)
        with self._as_one_process(), replaced(self.dataloader_config, dispatch_batches=False):
            prepared = super().prepare_data_loader(loader, device_placement)
        self._dataloaders[-1] = _Stream(prepared) if is_dispatched else with_shared_loading(prepared)
        self._dataloaders[-1]._is_accelerate_prepared = True
        return self._dataloaders[-1]

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> Any:
        return with_shared_loading(super().skip_first_batches(dataloader, num_batches))

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """Every rank gets all of them, since it takes all ranks to call the model."""
        yield inputs

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        """All ranks have the same batches."""
        yield

    def gather(self, tensor: Any) -> Any:
        is_count = type(tensor) is torch.Tensor and tensor.numel() == 1 and torch.is_grad_enabled()
        self._has_combined = True
        self._awaits_correction |= is_count and self._has_told_ranks
        return _whole(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        whole = self.gather(input_data)
        with self._as_one_process():
            return super().gather_for_metrics(whole, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        whole = self.gather(tensor)
        with self._as_one_process():
            return super().reduce(whole, reduction, scale)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        return tensor

    def check_trigger(self) -> bool:
        settle()
        is_set, self.flag_tensor = bool(vars(self)["flag_tensor"]), None
        return any(flag for (flag,) in WORLD.handshake("check_trigger", [is_set]))

    def wait_for_everyone(self) -> None:
        settle()
        super().wait_for_everyone()

    def end_training(self) -> None:
        """The process group lasts until the program ends, since a split model cannot be saved without it."""
        settle()
        for tracker in self.trackers:
            tracker.finish()
        atexit.register(self.state.destroy_process_group)

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Collective, if the model is split. It is then empty except on rank 0, as under FSDP."""
        return checkpoint.state_dict(model) if is_split(model) else model.state_dict()

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        super().save(_whole(obj), f, safe_serialization)

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        """Accelerate's files, with a checkpoint of `sw.save` for the models and the optimizers."""
        settle()
        state, hooked = self._trained(), self._models if self._save_model_state_pre_hook else []
        with (
            replaced(self, _models=hooked, _optimizers=[]),
            self.register_save_state_pre_hook(lambda models, weights, folder: weights.clear()),
        ):
            folder = Path(super().save_state(output_dir, safe_serialization, **kwargs))
        checkpoint.save(folder / _SHARDS, **state)
        return folder

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        """It also takes what the plain `Accelerator` has saved, for which every rank needs room."""
        state, optimizers = self._trained(), list(self._optimizers)

        def load_shards(models: list[Any], folder: str) -> None:
            if Path(folder, _SHARDS).is_dir():
                checkpoint.load(Path(folder, _SHARDS), **state)
                models.clear()
                optimizers.clear()
            else:
                gather(*state.values())

        with replaced(self, _optimizers=optimizers), self.register_load_state_pre_hook(load_shards):
            super().load_state(input_dir, load_kwargs, **kwargs)
        self.step: int = WORLD.run_on_first(lambda: self.step)  # A rank that is new has found no file of its own.
        follow_first_rank(WORLD)


def with_shared_loading(prepared: Any) -> Any:
    """Accelerate's loaders draw their batches from a plain one."""
    if type(prepared) is DataLoaderShard:
        prepared.base_dataloader = share_loading(prepared.base_dataloader)
    return prepared


class _Stream(DataLoaderShard):  # type: ignore[misc]
    """Every rank reads an iterable dataset itself. Like Accelerate's dispatcher, it notes the last batch's rows."""

    def __init__(self, prepared: Any) -> None:
        self.__dict__.update(vars(prepared))

    def __iter__(self) -> Iterator[Any]:
        follow_first_rank(WORLD)
        for batch in super().__iter__():
            if self.end_of_dataloader:
                self.remainder = find_batch_size(batch)
            yield batch


def _whole(values: Any) -> Any:
    """Collective, if any is deferred. Afterwards one rank alone may use them."""

    def whole(tensor: DeferredTensor) -> torch.Tensor:
        plain = read(tensor)
        return tensor if tensor.requires_grad else plain.clone()

    is_deferred = any(isinstance(x, DeferredTensor) for x in pytree.tree_leaves(values))
    return pytree.tree_map_only(DeferredTensor, whole, values) if is_deferred else values
