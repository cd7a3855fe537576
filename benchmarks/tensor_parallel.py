"""Tensor parallelism with DTensor, in Megatron's pattern: a layer split by its outputs feeds one split by its inputs.

DTensor has only equal shards. Sequence parallelism is left out, since Gloo's reduce-scatter is slower than its
all-reduce.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from benchmarks.data_parallel import replicated
from benchmarks.workloads import Batch, Workload

# The layers that read one norm share a DTensor, so their gradients are added up before the one all-reduce.
_SHARED_OUTPUT = PrepareModuleOutput(
    output_layouts=Replicate(), desired_output_layouts=Replicate(), use_local_output=False
)
_EMBEDDING = RowwiseParallel(input_layouts=Replicate())
_LOGITS = ColwiseParallel(use_local_output=False)  # They stay split by vocabulary, through the loss.


def tensor_parallel(workload: Workload, speeds: Sequence[float]) -> Callable[[], Tensor]:
    model, mesh = workload.model(), init_device_mesh("cpu", (len(speeds),))
    batch = _SPLITTERS[type(model).__name__](model, mesh, workload.batch())
    # One fused update cannot take both kinds of tensor.
    kinds = [
        [weight for weight in model.parameters() if isinstance(weight, DTensor) == split] for split in (True, False)
    ]
    optimizers = [workload.optimizer(nn.ParameterList(weights), fused=True) for weights in kinds]
    # Dropout on replicated values needs the same mask on all ranks, whatever other systems have drawn there.
    seeds = torch.Generator().manual_seed(0)

    def step() -> Tensor:
        torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), generator=seeds)))
        with loss_parallel():
            loss = model(**batch)["loss"]
            loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach().full_tensor() if isinstance(loss, DTensor) else loss.detach()

    return step


def _llama(model: nn.Module, mesh: DeviceMesh, batch: Batch) -> Batch:
    styles = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], _SHARED_OUTPUT)
    styles |= {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    styles |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    styles |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles)
    parallelize_module(model, mesh, {"model.embed_tokens": _EMBEDDING, "lm_head": _LOGITS})
    return batch


def _gpt2(model: nn.Module, mesh: DeviceMesh, batch: Batch) -> Batch:
    """The fused query, key and value are reordered, so that each rank's stretch has all three for its own heads."""
    styles = {"attn.c_attn": ColwiseParallel(), "attn.c_proj": RowwiseParallel()}
    styles |= {"mlp.c_fc": ColwiseParallel(), "mlp.c_proj": RowwiseParallel()}
    for block in model.transformer.h:
        for name in styles:
            block.set_submodule(name, _as_linear(block.get_submodule(name)))
        for weight in block.attn.c_attn.parameters():
            weight.data = weight.data.unflatten(0, (3, mesh.size(), -1)).transpose(0, 1).flatten(0, 2)
        block.attn.split_size //= mesh.size()
        parallelize_module(block, mesh, styles)
    parallelize_module(model, mesh, {"transformer.wte": _EMBEDDING, "lm_head": _LOGITS})
    model.lm_head.weight = model.transformer.wte.weight
    return batch


def _as_linear(layer: nn.Module) -> nn.Linear:
    """GPT-2 has its own linear layer, with a transposed weight, which the parallel styles do not know."""
    linear = nn.Linear(*layer.weight.shape, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
    return linear


def _vgg(model: nn.Module, mesh: DeviceMesh, batch: Batch) -> Batch:
    """The convolutions hold most of the work, so they are data parallel instead of repeated on every rank."""
    convolutions = replicated(nn.Sequential(*model.stages).to(memory_format=torch.channels_last))
    convolutions.register_comm_hook(None, _add_up)
    model.stages = nn.ModuleList([convolutions])
    parallelize_module(model.wide, mesh, {"0": ColwiseParallel(input_layouts=Shard(0)), "1": RowwiseParallel()})
    images = batch["images"].chunk(mesh.size())[mesh.get_local_rank()]
    return batch | {"images": images.contiguous(memory_format=torch.channels_last)}


def _add_up(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """The loss is already the whole batch's mean, so the ranks' gradients are not to be averaged."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


_SPLITTERS = {"LlamaForCausalLM": _llama, "GPT2LMHeadModel": _gpt2, "VGG": _vgg}
