"""A fault of the compiler's own reaches the user as an `sw.Error` that says where it arose and what to do."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
from torch import nn

import shardwright as sw
from tests.oracle import cluster


def predict(model, x):
    return model(x).tanh()


def lose(*_, **__):
    raise KeyError("lost")


@pytest.mark.parametrize(
    ("target", "stage"),
    [
        ("planning.make_plan", "planning"),
        ("pipeline.partition", "partitioning"),
        ("pipeline.fuse", "fusing"),
        ("pipeline.schedule", "scheduling"),
        ("pipeline.tune", "building"),
        ("compiler.Runner", "building"),
    ],
)
def test_the_function_and_the_stage_are_named(target, stage):
    function = sw.parallelize(predict, cluster=cluster([1]), backend="reference")
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    words = f"while {stage} predict .*KeyError.* fault in Shardwright.*SHARDWRIGHT_DISABLE=1"
    with mock.patch(f"shardwright.frontends.{target}", lose), pytest.raises(sw.Error, match=words) as caught:
        function(model, x)
    assert type(caught.value.__cause__) is KeyError
    torch.testing.assert_close(function(model, x), predict(model, x))


def test_the_op_and_the_users_line_are_named():
    def breaks_on_tanh(node):
        return lose() if node.op.name == "tanh" else True

    line = inspect.getsourcelines(predict)[1] + 1
    lowered = sw.jit(predict).lower(nn.Linear(3, 2), torch.randn(4, 3))
    words = rf"while fusing predict, near the op tanh at .*test_faults\.py:{line}\b"
    with (
        mock.patch("shardwright.frontends.pipeline.is_generated", breaks_on_tanh),
        pytest.raises(sw.Error, match=words),
    ):
        lowered.schedule  # noqa: B018


def test_a_full_disk_is_no_fault_of_the_compiler():
    with (
        mock.patch("shardwright.frontends.pipeline.tune", side_effect=OSError("full")),
        pytest.raises(OSError, match="full"),
    ):
        sw.jit(predict)(nn.Linear(3, 2), torch.randn(4, 3))


def fail_on(rank, target):
    function = sw.parallelize(predict, cluster=cluster([1, 1]), mesh=(2,), backend="reference")
    model, x = nn.Linear(3, 2), torch.ones(4, 3)
    broken = mock.patch(f"shardwright.frontends.{target}", lose)
    with (
        broken if torch.distributed.get_rank() == rank else contextlib.nullcontext(),
        pytest.raises(sw.Error) as caught,
    ):
        function(model, x)
    return str(caught.value)


@pytest.mark.parametrize(
    ("rank", "target", "stage"), [(0, "planning.make_plan", "planning"), (1, "pipeline.fuse", "fusing")]
)
def test_every_rank_hears_of_it(ranks, rank, target, stage):
    messages = ranks(2).run(fail_on, rank, target)
    assert f"while {stage} predict" in messages[rank]
    assert messages[1 - rank] == f"On rank {rank}: {messages[rank]}"
