"""An Accelerate script logs and saves on unequal ranks what it does with the plain Accelerator in one process."""

import accelerate
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import shardwright as sw
import shardwright.accelerate
from tests.frontends.prepare.rig import programs_of
from tests.frontends.prepare.test_models import llama
from tests.integration.loops.rig import is_split
from tests.integrations.rig import ROWS, Points, assert_alike, check, classifier, on_ranks
from tests.integrations.test_transformers import texts
from tests.sampling import sample


def accelerator_for(run, **options):
    if run.ranks:
        return shardwright.accelerate.Accelerator(parallelize=run.options, **options)
    return accelerate.Accelerator(**options)


def classifying(run):
    """Objects are prepared one by one, and one rank alone reads each loss."""
    accelerator, model, points = accelerator_for(run, gradient_accumulation_steps=2), classifier(), Points(24)
    loader, tests = DataLoader(points, run.rows, shuffle=True), DataLoader(Points(8, 1), run.rows)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=len(loader))
    model = accelerator.prepare(model)
    optimizer, loader, tests, scheduler = accelerator.prepare(optimizer, loader, tests, scheduler)
    log = []
    for _ in range(2):
        for rows, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(rows), labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            accelerator.print(loss.item() if accelerator.is_main_process else "")
            log.append(loss.detach())
    assert len(points.asked) == 48 // max(run.ranks, 1)
    assert run.ranks < 2 or is_split(model, optimizer)
    model.eval()
    with torch.no_grad():
        scores = torch.cat([accelerator.gather_for_metrics(model(rows)) for rows, _ in tests])
    accelerator.save_model(model, run.folder)
    accelerator.wait_for_everyone()
    weights = safetensors.torch.load_file(run.folder / "model.safetensors")
    return [accelerator.reduce(loss).item() for loss in log], scores, weights


def counting_tokens(run, precision="no"):
    """As in Accelerate's guide to accumulation for autoregressive models."""
    accelerator, model = (
        accelerator_for(run, gradient_accumulation_steps=2, mixed_precision=precision),
        llama(torch.float32),
    )
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, DataLoader(texts(24), run.rows))
    batches, log = list(loader), []
    for pair in batches[:2], batches[2:]:
        count = accelerator.gather(sum(batch["labels"][:, 1:].ne(-100).sum() for batch in pair)).sum()
        for batch in pair:
            loss = model(**batch, num_items_in_batch=count, use_cache=False).loss
            accelerator.backward(loss * accelerator.gradient_accumulation_steps * accelerator.num_processes)
            log.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    assert not run.ranks or "forward, backward, step" in dict(programs_of(model))
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    with torch.no_grad():
        log.append(model(**batches[0]).loss)
    accelerator.save(model.state_dict(), run.folder.with_suffix(".pt"))
    model.save_pretrained(run.folder, is_main_process=accelerator.is_main_process)
    accelerator.wait_for_everyone()
    saved = torch.load(run.folder.with_suffix(".pt")), safetensors.torch.load_file(run.folder / "model.safetensors")
    return [loss.item() for loss in log], saved


def splitting_batches(run):
    accelerator = accelerator_for(run, dataloader_config=accelerate.DataLoaderConfiguration(split_batches=True))
    loader = accelerator.prepare(DataLoader(points := Points(20), ROWS))
    rest = list(accelerator.skip_first_batches(loader, 1))
    assert len(points.asked) <= 14 // max(run.ranks, 1) + 1
    if accelerator.is_last_process:
        accelerator.set_trigger()
    names = accelerator.gather_for_metrics(["a", "b"])
    return rest, names, accelerator.num_processes, accelerator.check_trigger(), accelerator.check_trigger()


@pytest.mark.parametrize(
    "script", sample([classifying, counting_tokens, splitting_batches], [classifying, splitting_batches])
)
def test_a_script_on_unequal_ranks(ranks, tmp_path, script):
    check(ranks, script, tmp_path)


@pytest.mark.slow
def test_mixed_precision(ranks, tmp_path):
    check(ranks, counting_tokens, tmp_path, "bf16", tolerance=1e-2)


def resumable(run, checkpoint=None):
    accelerator, model = accelerator_for(run, step_scheduler_with_optimizer=False), classifier()
    optimizer, loader = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-4), DataLoader(Points(12), run.rows, True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    def epoch():
        for rows, labels in loader:
            accelerator.backward(loss := F.cross_entropy(model(rows), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            yield loss.item()

    list(epoch())
    if checkpoint:
        list(epoch())
        accelerator.load_state(checkpoint)
    else:
        accelerator.save_state(run.folder / "halfway")
    return list(epoch())


@pytest.mark.slow
def test_resuming_on_other_ranks(ranks, tmp_path):
    expected = check(ranks, resumable, tmp_path)
    for size, source in (2, "split"), (3, "plain"):
        results = on_ranks(ranks, size, resumable, tmp_path / str(size), tmp_path / source / "halfway")
        assert_alike(results, [expected] * size)


def scales_by_an_earlier_number_of_ranks(run):
    accelerator, weight = accelerator_for(run), torch.ones(3, requires_grad=True)
    processes = accelerator.num_processes
    count = accelerator.gather(torch.tensor(3)).sum()
    with pytest.raises(sw.Error, match="earlier value of accelerator"):
        accelerator.backward(weight.sum() * processes / count)
    accelerator.backward(weight.sum() * accelerator.num_processes / count)
    return weight.grad


def test_a_loss_is_never_scaled_by_the_number_of_ranks(ranks, tmp_path):
    for gradient in on_ranks(ranks, 3, scales_by_an_earlier_number_of_ranks, tmp_path):
        torch.testing.assert_close(gradient, torch.full((3,), 1 / 3))
