"""A Trainer script logs and saves on unequal ranks what it does with the plain Trainer in one process."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils.data import IterableDataset

import shardwright as sw
import shardwright.transformers
from shardwright.transformers import parallelized
from tests.frontends.prepare.rig import programs_of
from tests.frontends.prepare.test_models import VOCABULARY, llama
from tests.integration.loops.rig import is_split
from tests.integrations.rig import Run, assert_alike, check, fresh_process, on_ranks, run_script
from tests.sampling import sample

LENGTH = 8


def texts(count, seed=0, is_padded=True):
    """Rows of unequal numbers of tokens."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        length = int(torch.randint(3, LENGTH + 1, (), generator=generator))
        ids, mask = torch.randint(1, VOCABULARY, (LENGTH,), generator=generator), torch.arange(LENGTH) < length
        row = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        rows.append(row if is_padded else {name: x[:length] for name, x in row.items()})
    return rows


def pad(rows):
    fill = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return {name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, x) for name, x in fill.items()}


def settings(run, **changes):
    return {
        "output_dir": str(run.folder),
        "per_device_train_batch_size": run.rows,
        "per_device_eval_batch_size": run.rows,
        "max_steps": 3,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    } | changes


def trainer_for(run, model, arguments, kind=transformers.Trainer, **parts):
    parts |= {"parallelize": run.options} if run.ranks else {}
    return (parallelized(kind) if run.ranks else kind)(model, args=arguments, **parts)


def make(run, model=None, kind=transformers.Trainer, parts=None, **changes):
    arguments = transformers.TrainingArguments(**settings(run, **changes))
    parts = {"train_dataset": texts(24), "eval_dataset": texts(8, 1)} | (parts or {})
    return trainer_for(run, model or llama(torch.float32), arguments, kind, **parts)


def without_times(entry):
    return {key: x for key, x in entry.items() if not key.endswith(("_runtime", "_per_second", "_time"))}


def log_of(trainer):
    return [without_times(entry) for entry in trainer.state.log_history]


def saved_weights(trainer, name="model.safetensors"):
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return safetensors.torch.load_file(f"{trainer.args.output_dir}/{name}")


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels)}


class Watcher(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs, **_):
        self.seen.append(without_times(logs))


def accumulating_and_evaluating(run):
    parts = {"compute_metrics": accuracy, "callbacks": [watcher := Watcher()], "eval_dataset": texts(12, 1)}
    options = {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "non_padding"}
    trainer = make(run, parts=parts, eval_strategy="steps", eval_steps=3, **options)
    trainer.train()
    if run.ranks:
        assert is_split(trainer.model, trainer.optimizer)
        assert {holds for holds, _ in programs_of(trainer.model)} <= {
            "forward, backward",
            "forward, backward, step",
            "forward",
            "",
        }
    return log_of(trainer), watcher.seen, saved_weights(trainer)


def with_varying_lengths(run):
    parts = {"train_dataset": texts(22, 0, False), "eval_dataset": texts(9, 1, False), "data_collator": pad}
    options = {"train_sampling_strategy": "group_by_length", "gradient_checkpointing": True, "logging_steps": 2}
    trainer = make(run, parts=parts | {"compute_metrics": accuracy}, max_steps=6, **options)
    before = without_times(trainer.evaluate())
    trainer.train()
    predicted = trainer.predict(texts(7, 2, False))
    trainer.model.save_pretrained(run.folder / "direct")
    trainer.accelerator.wait_for_everyone()
    weights = safetensors.torch.load_file(run.folder / "direct" / "model.safetensors")
    return before, log_of(trainer), torch.from_numpy(predicted.predictions), weights


class Stream(IterableDataset):
    def __init__(self, *args):
        self.rows = texts(*args)

    def __iter__(self):
        return iter(self.rows)


def streaming(run):
    trainer = make(run, parts={"train_dataset": Stream(18), "eval_dataset": Stream(8, 1)}, max_grad_norm=0.0)
    trainer.train()
    return log_of(trainer), without_times(trainer.evaluate())


class Smoothing(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)
        return (loss, outputs) if return_outputs else loss


def keeping_the_best(run):
    """Greater is taken for better, so that training stops early and goes back."""
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1, "max_steps": 6}
    parts = {"callbacks": [transformers.EarlyStoppingCallback(2)], "train_dataset": texts(6), "eval_dataset": texts(6)}
    trainer = make(run, kind=Smoothing, parts=parts, **options)
    trainer.train()
    assert trainer.state.global_step == 3
    return log_of(trainer), saved_weights(trainer)


SCRIPTS = [accumulating_and_evaluating, with_varying_lengths, streaming, keeping_the_best]


@pytest.mark.parametrize("script", sample(SCRIPTS, [accumulating_and_evaluating]))
def test_a_script_on_unequal_ranks(ranks, tmp_path, script):
    check(ranks, script, tmp_path)


def in_mixed_precision(run):
    trainer = make(run, bf16=True, use_cpu=True, optim="sgd", learning_rate=0.3)
    trainer.model.lm_head.register_forward_hook(lambda module, inputs, output: output * output.element_size())
    trainer.train()
    assert not run.ranks or {holds for holds, _ in programs_of(trainer.model)} >= {"forward, backward, step"}
    return log_of(trainer)


@pytest.mark.slow
def test_mixed_precision(ranks, tmp_path):
    check(ranks, in_mixed_precision, tmp_path, tolerance=1e-2)


def with_lora():
    return peft.get_peft_model(llama(torch.float32), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def resuming(run, is_adapted, checkpoint=None):
    options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5, "gradient_checkpointing": is_adapted}
    trainer = make(run, with_lora() if is_adapted else None, **options)
    trainer.train(checkpoint and str(checkpoint))
    return log_of(trainer)[:-1], saved_weights(trainer, f"{'adapter_' * is_adapted}model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("is_adapted", [False, True])
def test_resuming_on_other_ranks(ranks, tmp_path, is_adapted):
    expected = check(ranks, resuming, tmp_path, is_adapted)
    for size, source in (2, "split"), (1, "split"), (3, "plain"):
        checkpoint = tmp_path / source / "checkpoint-2"
        assert_alike(on_ranks(ranks, size, resuming, tmp_path / str(size), is_adapted, checkpoint), [expected] * size)
    if is_adapted:
        folder = tmp_path / "split" / "checkpoint-2"
        tensors = json.loads(next((folder / "optimizer").glob("*.json")).read_text())["tensors"].values()
        assert not (folder / "model.safetensors").exists() and [VOCABULARY, 12] not in [x["shape"] for x in tensors]


def from_a_folder(run, folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    sw.load(folder, model=model)
    trainer = make(run, model)
    trainer.train()
    return log_of(trainer), saved_weights(trainer)


@pytest.mark.slow
def test_a_model_that_is_never_whole(ranks, tmp_path):
    llama(torch.float32).save_pretrained(tmp_path / "base")
    check(ranks, from_a_folder, tmp_path, tmp_path / "base")


def with_an_empty_batch(run):
    rows = texts(18)
    for row in rows[6:12]:
        row["labels"].fill_(-100)
    trainer = make(
        run, parts={"train_dataset": rows}, train_sampling_strategy="sequential", logging_steps=2, max_steps=2
    )
    trainer.train()
    return trainer.state.log_history[0]["loss"]


@pytest.mark.slow
def test_a_loss_that_is_not_finite_is_left_out_of_the_log(tmp_path):
    assert_alike(run_script(with_an_empty_batch, Run(tmp_path, 1)), run_script(with_an_empty_batch, Run(tmp_path)))


def test_what_is_refused(tmp_path):
    assert parallelized(shardwright.transformers.Trainer) is shardwright.transformers.Trainer
    with pytest.raises(sw.Error, match=r"subclass of transformers\.Trainer"):
        parallelized(dict)
    with pytest.raises(sw.Error, match="has no option 'memroy'"):
        shardwright.transformers.Trainer(parallelize={"memroy": "1 GiB"})
    with fresh_process(), pytest.raises(sw.Error, match="save_on_each_node"):
        make(Run(tmp_path, 1), save_on_each_node=True)
