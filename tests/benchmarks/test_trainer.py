"""The Trainer benchmark: all its systems train alike, in processes of their own."""

from functools import partial

import pytest

from benchmarks import trainer
from benchmarks.workloads import Workload, token_batch
from tests.benchmarks.test_ragged import LLAMA, cells_of


@pytest.mark.slow
def test_the_systems_take_turns_and_agree():
    workload = Workload(LLAMA.build, partial(token_batch, rows=4, length=8, vocabulary=32), learning_rate=1e-2)
    readings = trainer.race("even", ["eager", "ddp", "shardwright"], workload, 5)
    assert [len(own) for own in readings.values()] == [5] * 3
    assert "1.000 (1.000 to 1.000)" in cells_of(trainer.table_of("tiny", readings))["shardwright"]
