"""The step benchmark: its peers train the same model, a cheat is caught, and its clusters leave nothing behind."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks import step
from benchmarks.clusters import CLUSTERS, emulate
from benchmarks.data_parallel import deal_rows
from benchmarks.models import VGG, Experts, MixtureOfExperts
from benchmarks.rank import interleave
from benchmarks.results import Record, training_faults
from benchmarks.systems import SYSTEMS, applies
from benchmarks.workloads import Workload, gpt2, image_batch, llama, token_batch, train_step

TOKENS = partial(token_batch, rows=7, length=8, vocabulary=32)
SMALL = {
    "llama": Workload(partial(llama, width=16, layers=1, heads=2, key_value_heads=2, hidden=24, vocabulary=32), TOKENS),
    "gpt2": Workload(partial(gpt2, width=16, layers=1, heads=2, vocabulary=32, dropout=0.0), TOKENS),
    "vgg": Workload(partial(VGG, channels=(4, 8), hidden=16, image=8), partial(image_batch, rows=6, image=8)),
    "moe": Workload(partial(MixtureOfExperts, width=16, layers=1, heads=2, hidden=8, vocabulary=32), TOKENS),
}
PEERS = ("eager", "ddp", "weighted", "fsdp2", "tensor", "hybrid")

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="pins ranks to two cores"
)


def never_exchanges_gradients(workload, speeds):
    model = workload.model()
    batch = {name: tensor[:6].chunk(2)[torch.distributed.get_rank()] for name, tensor in workload.batch().items()}
    return partial(train_step, model, workload.optimizer(model), batch)


@pytest.mark.parametrize("name", SMALL)
def test_every_workload_learns(name):
    workload = SMALL[name]
    model = workload.model()
    optimizer = workload.optimizer(model)
    before = [parameter.clone() for parameter in model.parameters()]
    losses = [train_step(model, optimizer, workload.batch()) for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    assert not any(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("name", ["vgg", "moe"])
def test_peers_track_eager_and_a_cheat_does_not(ranks, name):
    systems = {peer: SYSTEMS[peer] for peer in PEERS if applies(peer, name)} | {"cheat": never_exchanges_gradients}
    records, on_other_rank = ranks(2).run(interleave, SMALL[name], systems, (1.0, 1 / 3), 3)
    assert records == on_other_rank
    assert [fault.split(":")[0] for fault in training_faults(records, SMALL[name].tolerance)] == ["cheat"]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_tensor_parallel_transformers_track_eager(ranks, name):
    systems = {peer: SYSTEMS[peer] for peer in ("eager", "tensor")}
    records, _ = ranks(2).run(interleave, SMALL[name], systems, (1.0, 1.0), 3)
    assert records["tensor"].losses == pytest.approx(records["eager"].losses, rel=1e-6)


def test_a_loss_that_stays_put_or_is_nan_is_a_fault():
    losses = {"eager": (3.0, 2.0, 1.0), "frozen": (3.0, 3.0, 3.0), "broken": (3.0, float("nan"), 1.0)}
    frozen, broken = training_faults({name: Record((1.0,) * 3, each) for name, each in losses.items()}, 0.01)
    assert "did not fall" in frozen
    assert "at step 2 is nan" in broken


def test_experts_equal_a_loop_over_each_tokens_two_best():
    torch.manual_seed(0)
    layer = Experts(width=6, hidden=5, experts=4, capacity_factor=2.0).double()  # room for every token
    x = torch.randn(2, 5, 6, dtype=torch.float64)

    def one_token(token):
        scores, best = layer.gate(token).softmax(-1).topk(2)
        outputs = [torch.nn.functional.gelu(token @ layer.up[expert]) @ layer.down[expert] for expert in best]
        return scores @ torch.stack(outputs) / scores.sum()

    torch.testing.assert_close(layer(x).flatten(0, 1), torch.stack([one_token(token) for token in x.flatten(0, 1)]))


def test_rows_are_dealt_by_speed():
    assert deal_rows(12, CLUSTERS["skewed"].speeds) == [9, 3]
    assert deal_rows(12, CLUSTERS["even"].speeds) == [6, 6]
    assert deal_rows(4, (100.0, 1.0)) == [3, 1]


@needs_two_cores
def test_busy_loops_end_when_the_benchmark_is_interrupted(monkeypatch):
    started, start = [], subprocess.Popen

    def start_and_record(*args, **options):
        started.append(start(*args, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_record)
    with pytest.raises(KeyboardInterrupt), emulate(CLUSTERS["skewed"]):
        assert [process.poll() for process in started] == [None, None]
        raise KeyboardInterrupt
    assert all(process.returncode < 0 for process in started)


@needs_two_cores
def test_the_command(tmp_path, capsys):
    arguments = ["--workload=moe", "--cluster=one", "--systems=eager", "--steps=2", "--warmup=0"]
    assert step.main([*arguments, f"--json={tmp_path / 'result.json'}"]) == 0
    losses = json.loads((tmp_path / "result.json").read_text())["records"]["eager"]["losses"]
    assert f"{losses[0]:.3f} to {losses[1]:.3f}" in capsys.readouterr().out
