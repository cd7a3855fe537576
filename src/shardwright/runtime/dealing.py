"""A batch of which each rank holds only its own rows: what stands for the whole, and how the rows travel."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardwright.cluster.group import WORLD, as_bytes
from shardwright.ir import Shape
from shardwright.ir.index import dense_strides
from shardwright.ir.structure import Rows
from shardwright.runtime.state.tensor import placeholder


class LocalRows(NamedTuple):
    """This rank's part of a tensor."""

    tensor: torch.Tensor
    rows: Rows


_behind: dict[int, LocalRows] = {}
"""By the `id` of each living stand-in. An attribute would be seen by the step, as one of its tensor's."""


def dataless_like(shape: Shape, like: torch.Tensor) -> torch.Tensor:
    """A tensor with no memory, which is captured as a contiguous one of the class and on the device of `like`."""
    on_host = like.is_cpu or like.is_meta
    with torch.inference_mode(False):
        if on_host:
            tensor = torch.empty(shape, dtype=like.dtype, device="meta")
        else:
            tensor = placeholder(shape, like.dtype, like.device).detach()
        tensor = tensor if type(like) is torch.Tensor else tensor.as_subclass(type(like))
    vars(tensor).update({} if on_host else {"whole_strides": dense_strides(shape)})
    return tensor


def global_proxy(tensor: torch.Tensor, rows: Rows) -> torch.Tensor:
    """What the step gets in place of all the ranks' rows, of which `tensor` has this one's."""
    whole = dataless_like(_resized(tensor.shape, rows.dim, sum(rows.counts)), tensor)
    _behind[id(whole)] = LocalRows(tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor), rows)
    weakref.finalize(whole, _behind.pop, id(whole))
    return whole


def local_rows(tensors: Sequence[torch.Tensor]) -> dict[int, LocalRows]:
    """What each stand-in among the tensors stands for here, by its position."""
    return {at: _behind[id(x)] for at, x in enumerate(tensors) if id(x) in _behind} if _behind else {}


class RowTransfer(NamedTuple):
    """Along `dim`, each rank has some rows and wants some. `tensor` is what this one has.

    Any two runs that ranks have are the same or do not overlap.
    """

    tensor: torch.Tensor
    dim: int
    have: tuple[range, ...]
    want: tuple[range, ...]


def redistribute_rows(deals: Sequence[RowTransfer], device: torch.device) -> list[torch.Tensor]:
    """Collective. The rows that this rank wants of each, contiguous and on `device`. No others travel."""
    rank, wire = WORLD.rank, WORLD.transport_device(device)
    results, sends, receives, arrivals = [], [], [], []
    with torch.inference_mode(False):
        for tensor, dim, have, want in deals:
            mine, wanted, tensor = have[rank], want[rank], tensor.detach().resolve_conj()
            if mine == wanted:
                results.append(tensor.to(device).contiguous())
            else:
                results.append(tensor.new_empty(_resized(tensor.shape, dim, len(wanted)), device=device))
            for sender, receiver, run in _runs(have, want, rank):
                source = tensor.narrow(dim, run.start - mine.start, len(run)) if sender == rank else None
                target = results[-1].narrow(dim, run.start - wanted.start, len(run)) if receiver == rank else None
                if source is not None and target is None and source.numel():
                    sends.append((as_bytes(source.to(wire).contiguous()), receiver))
                elif source is None and target is not None and target.numel():
                    is_direct = target.is_contiguous() and target.device == wire
                    landing = target if is_direct else target.new_empty(target.shape, device=wire)
                    receives.append((as_bytes(landing), sender))
                    arrivals += [] if is_direct else [(target, landing)]
                elif source is not None and target is not None and mine != wanted:
                    target.copy_(source)
        with WORLD.communicating("while dealing the batch's rows"):
            for work in WORLD.post(receives, sends):
                work.wait()
        for target, landing in arrivals:
            target.copy_(landing)
    return results


@functools.lru_cache(maxsize=1024)
def _runs(have: tuple[range, ...], want: tuple[range, ...], rank: int) -> list[tuple[int, int, range]]:
    """The sender, the receiver and the rows of each move in which `rank` takes part."""
    runs = []
    for receiver, wanted in enumerate(want):
        for held in dict.fromkeys(have):
            sender = receiver if have[receiver] == held else have.index(held)
            run = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
            runs += [(sender, receiver, run)] if run and rank in (sender, receiver) else []
    return runs


def _resized(shape: Sequence[int], dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
