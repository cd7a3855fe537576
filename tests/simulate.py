"""Runs every rank's share of a distributed program in one process, with the reference interpreter."""

import math
from collections import Counter

import torch

from shardwright.cluster import Link, Mesh
from shardwright.ir import verify
from shardwright.ir.interpret import evaluate
from shardwright.partition import Exchange, partition
from shardwright.partition.exchange import within
from shardwright.plan.distributed import Wait
from shardwright.plan.placement import FactorView, Partial, extents, local_shape

_COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def grid(*shape):
    """A mesh of this shape, for tests that need no cluster."""
    return Mesh(shape, tuple(range(math.prod(shape))), (Link(bandwidth=1e9, latency=1e-6),) * len(shape))


def simulate(distributed, mesh, inputs):
    """Takes whole inputs, and gives every output whole, updates included. Asserts that replicas agree."""
    program, replicated = distributed.program, (None,) * len(mesh.shape)
    placed = [(x, distributed.placements[value]) for x, value in zip(inputs, program.inputs, strict=True)]
    outputs = run_ranks(
        {rank: partition(distributed, mesh, rank) for rank in mesh.ranks},
        {rank: [shard(x, placement, mesh, rank) for x, placement in placed] for rank in mesh.ranks},
    )
    return [
        assemble(
            {rank: outputs[rank][position] for rank in mesh.ranks},
            value.shape,
            distributed.placements.get(value, replicated),
            mesh,
        )
        for position, value in enumerate(program.outputs)
    ]


def shard(whole, placement, mesh, rank):
    """What `rank` holds of a tensor. The parts of a partial tensor all differ from it."""
    at = mesh.coordinates(rank)
    for axis, entry in enumerate(placement):
        if isinstance(entry, Partial):
            whole = _parts(whole, entry.reduction, mesh.shape[axis])[at[axis]]
    view, shape = FactorView.of(tuple(whole.shape), placement), local_shape(tuple(whole.shape), placement, at)
    return whole.reshape(view.shape)[_slices(view.box(placement, at))].reshape(shape).clone()


def _parts(whole, reduction, count):
    positions = torch.arange(whole.numel()).view(whole.shape)
    if whole.dtype == torch.bool:
        return [torch.where(positions % count == member, whole, reduction == "min") for member in range(count)]
    if reduction == "sum":
        others = [((positions + 3 * member) % 7 - 3).to(whole.dtype) for member in range(1, count)]
        return [whole - sum(others), *others]
    worse = whole + (1 if reduction == "min" else -1)
    return [torch.where(positions % count == member, whole, worse) for member in range(count)]


def assemble(shards, shape, placement, mesh):
    """The whole tensor, from what each rank holds of it."""
    view = FactorView.of(shape, placement)
    partial = [axis for axis, entry in enumerate(placement) if isinstance(entry, Partial)]
    parts, seen = {}, {}
    for rank, held in shards.items():
        at = mesh.coordinates(rank)
        assert held.shape == local_shape(shape, placement, at), f"rank {rank} holds a shard of the wrong shape"
        twin = seen.setdefault(tuple(c for c, entry in zip(at, placement, strict=True) if entry is not None), held)
        if twin is not held:
            torch.testing.assert_close(held, twin, rtol=0, atol=0, equal_nan=True, msg=f"rank {rank}'s replica differs")
        box = view.box(placement, at)
        part = parts.setdefault(tuple(at[axis] for axis in partial), _poisoned(view.shape, held.dtype))
        part[_slices(box)] = held.reshape(extents(box))
    whole, *others = parts.values()
    for other in others:
        whole = _COMBINE[placement[partial[0]].reduction](whole, other)
    return whole.reshape(shape)


def run_ranks(programs, inputs):
    """Both arguments map ranks to what is theirs, and so does the result. Asserts that no rank waits for ever."""
    mail, outputs = {}, {}
    running = {rank: _run_rank(program, inputs[rank], mail) for rank, program in programs.items()}
    while running:
        before = len(mail), len(outputs)
        for rank, steps in list(running.items()):
            try:
                next(steps)
            except StopIteration as stop:
                outputs[rank] = stop.value
                del running[rank]
        assert (len(mail), len(outputs)) != before, f"ranks {list(running)} wait for an exchange that never comes"
    return outputs


def _run_rank(program, inputs, mail):
    """A generator, which yields while an exchange lacks some member's operands, and returns the outputs."""
    verify(program)
    tensors, rounds = dict(zip(program.inputs, inputs, strict=True)), Counter()

    def read(value):
        return tensors[value] if value.number is None else torch.tensor(value.number, dtype=value.dtype)

    for node in program.nodes:
        op, operands = node.op, [read(operand) for operand in node.operands]
        if isinstance(op, Exchange):
            rounds[op.ranks] += 1
            keys = [(op.ranks, rounds[op.ranks], member) for member in range(len(op.ranks))]
            mail[keys[op.me]] = op.transfers, operands
            while not all(key in mail for key in keys):
                yield
            assert all(mail[key][0] == op.transfers for key in keys), "the members disagree about an exchange"
            results = [_receive(t, op.me, [mail[key][1][n] for key in keys]) for n, t in enumerate(op.transfers)]
        else:
            results = operands if isinstance(op, Wait) else evaluate(node, operands, torch.device("cpu"))
        for value, tensor in zip(node.results, results, strict=True):
            assert (tensor.shape, tensor.dtype) == (value.shape, value.dtype), f"{op} did not give {value.type}"
            tensors[value] = tensor
    return [read(output) for output in program.outputs]


def _receive(transfer, me, sent):
    want = transfer.want[me]
    result, arrivals = _poisoned(extents(want), sent[me].dtype), torch.zeros(extents(want), dtype=torch.int64)
    for sender, tensor in enumerate(sent):
        if box := transfer.piece(sender, me):
            piece, where = tensor[within(box, transfer.have[sender])], within(box, want)
            if transfer.reduction and arrivals[where].any():
                piece = _COMBINE[transfer.reduction](result[where], piece)
            result[where] = piece
            arrivals[where] += 1
    expected = len(sent) if transfer.reduction else 1
    assert (arrivals == expected).all(), f"the boxes of the {transfer.name} leave gaps or overlap"
    return result


def _slices(box):
    return tuple(slice(start, stop) for start, stop in box)


def _poisoned(shape, dtype):
    return torch.full(shape, math.nan if dtype.is_floating_point else 111).to(dtype)
