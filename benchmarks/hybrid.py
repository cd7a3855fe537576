"""The plan for `vgg` that is written out manually: convolutions split by rows, wide layers by features, both by speed.

The first wide layer is split by its outputs and the second by its inputs, so nothing travels between them. Gloo's own
all-gather and reduce-scatter are slow and want equal parts, so every exchange is a round of point-to-point messages.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.data_parallel import deal_rows
from benchmarks.workloads import Workload


def hybrid(workload: Workload, speeds: Sequence[float]) -> Callable[[], Tensor]:
    model, batch, rank, size = workload.model(), workload.batch(), dist.get_rank(), len(speeds)
    convolutions, head, (first, second) = nn.Sequential(*model.stages), model.head, model.wide
    convolutions.to(memory_format=torch.channels_last)  # which oneDNN takes without reordering
    rows, features = deal_rows(len(batch["labels"]), speeds), deal_rows(first.out_features, speeds)
    images, labels = batch["images"].split(rows)[rank].contiguous(memory_format=torch.channels_last), batch["labels"]

    def own(whole: Tensor, dim: int) -> nn.Parameter:
        return nn.Parameter(whole.detach().split(features, dim)[rank].clone(memory_format=torch.contiguous_format))

    wide = nn.ParameterList([own(first.weight, 0), own(first.bias, 0), own(second.weight, 1), second.bias])
    first_weight, first_bias, second_weight, second_bias = wide
    classifier_optimizer = workload.optimizer(nn.ModuleList([wide, head]), fused=True)
    convolution_optimizer = workload.optimizer(convolutions, fused=True)
    filters = list(convolutions.parameters())

    def step() -> Tensor:
        own_rows = convolutions(images).flatten(1)
        gathered = _exchange([own_rows.detach()] * size, [(count, own_rows.shape[1]) for count in rows])
        all_rows = torch.cat(gathered()).requires_grad_()
        part = F.linear(F.relu(F.linear(all_rows, first_weight, first_bias)), second_weight)
        total = _sum([part.detach()] * size)().requires_grad_()
        loss = F.cross_entropy(head(F.relu(total + second_bias)), labels)

        loss.backward()
        part.backward(total.grad)
        own_rows.backward(_sum(all_rows.grad.split(rows))())
        summed = _sum([torch.cat([weight.grad.flatten() for weight in filters])] * size)
        classifier_optimizer.step()  # while the convolutions' gradients travel
        for weight, gradient in zip(filters, summed().split([weight.numel() for weight in filters]), strict=True):
            weight.grad.copy_(gradient.view_as(weight))
        convolution_optimizer.step()
        classifier_optimizer.zero_grad()
        convolution_optimizer.zero_grad()
        return loss.detach()

    return step


def _exchange(parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Callable[[], list[Tensor]]:
    """Starts sending each rank its part. The result waits for what each rank sends here, which has those shapes."""
    rank = dist.get_rank()
    received = [parts[rank] if peer == rank else torch.empty(shape) for peer, shape in enumerate(shapes)]
    peers = [peer for peer in range(len(parts)) if peer != rank]
    works = [dist.irecv(received[peer], peer) for peer in peers] + [dist.isend(parts[peer], peer) for peer in peers]

    def wait() -> list[Tensor]:
        for work in works:
            work.wait()
        return received

    return wait


def _sum(parts: Sequence[Tensor]) -> Callable[[], Tensor]:
    """As `_exchange`, but adds up what arrives: a reduce-scatter, or an all-reduce if the parts are all one."""
    wait = _exchange(parts, [parts[dist.get_rank()].shape] * len(parts))
    return lambda: reduce(torch.add, wait())
