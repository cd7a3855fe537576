"""In tests, a pass that makes something ill formed fails at once."""

import dataclasses
import os

import pytest
import torch

from shardwright.fuse import Buffer, FusedProgram, LibraryCall, StridedView
from shardwright.ir import Origin, Program, Type, Value, rewrite
from shardwright.ops import elementwise as e
from shardwright.schedule.buffers import schedule
from shardwright.sharding.distributed import DistributedBuilder, Reshard
from shardwright.sharding.placement import Partial, Shares, Split
from shardwright.sharding.replicas import with_broadcasts

ROWS = Split(0, 1, 4, Shares.even(2))


def negation():
    x = Value(Type((4, 3), torch.float32))
    return Program.of([x], [e.neg(x)])


def read_a_stranger():
    return rewrite(negation(), lambda node, operands: [e.neg(Value(operands[0].type))])


def test_the_pass_is_named(monkeypatch):
    with pytest.raises(AssertionError, match=r"after rewrite: .* not defined"):
        read_a_stranger()
    monkeypatch.delenv("SHARDWRIGHT_VERIFY_IR")
    assert len(read_a_stranger().nodes) == 1


def test_the_ranks_of_a_pool_verify_too(ranks):
    assert ranks(3).run(os.getenv, "SHARDWRIGHT_VERIFY_IR") == ["1"] * 3


@pytest.mark.parametrize(
    ("held", "build", "words"),
    [
        ((None, None), lambda b, node, x: b.run(node, [x], (ROWS, None)).result, "not those of its strategy"),
        ((ROWS, ROWS), lambda b, _, x: b.emit(Reshard(0), [x], [x.type], [(None, None)], Origin()).result, "own axis"),
        ((Partial(), None), lambda b, _, x: b.cast(x, torch.float16, Origin()), "rounds a partial sum"),
    ],
)
def test_placements_are_verified(held, build, words):
    program = negation()
    builder = DistributedBuilder(placements={program.inputs[0]: held})
    distributed = builder.finish(program, [build(builder, program.nodes[0], program.inputs[0])])
    with pytest.raises(AssertionError, match=f"after with_broadcasts: .*{words}"):
        with_broadcasts(distributed, (1, 1))


def test_schedules_are_verified():
    window = StridedView.fresh((4, 3), (3, 1), torch.float32)
    unwritten, result = (dataclasses.replace(window, buffer=Buffer(12, torch.float32)) for _ in range(2))
    with pytest.raises(AssertionError, match=r"after schedule: .* nothing has written"):
        schedule(
            FusedProgram((window,), (LibraryCall(negation().nodes[0], (unwritten,), (result,)),), (result,)),
            {},
            [(3, 1)],
        )
