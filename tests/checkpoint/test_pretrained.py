"""Hugging Face folders load into models on the meta device as `from_pretrained` loads them, and go back again."""

import gc
import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import shardwright as sw
from tests.checkpoint.folders import TOKENS, fine_tune, on_meta, refused, saved, whole
from tests.checkpoint.training import message_of, step_for
from tests.oracle import assert_same, state_of


@pytest.fixture
def llama(tmp_path):
    return saved(tmp_path / "llama", transformers.AutoModelForCausalLM, "llama", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", {}), ("mixtral", {"num_local_experts": 11, "num_key_value_heads": 1})]
)
def test_a_folder_loads_as_from_pretrained_loads_it(tmp_path, family, options):
    kind = transformers.AutoModelForCausalLM
    folder = saved(tmp_path / "in", kind, family, **options)
    model = on_meta(folder)
    assert sw.load(folder, model=model) == {}
    assert_same(state_of(model), state_of(kind.from_pretrained(folder)), tolerance=0)
    model.save_pretrained(tmp_path / "out", state_dict=sw.state_dict(model))
    written = {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), written, tolerance=0)


def test_a_new_head_is_initialised_and_named(tmp_path):
    folder = saved(tmp_path, transformers.AutoModel, "llama")
    model = on_meta(folder, transformers.AutoModelForSequenceClassification, num_labels=500).bfloat16()
    with pytest.warns(UserWarning, match="lacks score.weight"):
        sw.load(folder, model=model)
    assert model.score.weight.float().std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert_same(state_of(model.model), state_of(transformers.AutoModel.from_pretrained(folder).bfloat16()), tolerance=0)
    with pytest.warns(UserWarning, match="has score.weight, which LlamaModel does not use"):
        model.save_pretrained(tmp_path / "classifier")
        sw.load(tmp_path / "classifier", model=on_meta(folder, transformers.AutoModel))


def test_a_plain_module_is_initialised_by_its_own_code_or_refused(tmp_path):
    body = nn.Linear(2, 3)
    save_file({f"body.{key}": x for key, x in body.state_dict().items()}, tmp_path / "weights.safetensors")
    with torch.device("meta"):
        model = nn.ModuleDict({"body": nn.Linear(2, 3), "norm": nn.BatchNorm1d(3)})
        model.norm.register_buffer("rows", torch.arange(3))
        model.gain = torch.ones(())
    assert "model.norm.rows, model.gain would stay empty" in message_of(lambda: sw.load(tmp_path, model=model))
    assert model.body.weight.is_meta
    model.norm.rows, model.gain = torch.arange(3), torch.ones(())
    with pytest.warns(UserWarning, match="lacks norm.weight"):
        sw.load(tmp_path / "weights.safetensors", model=model)
    assert_same(state_of(model.body), state_of(body), tolerance=0)
    assert_same(state_of(model.norm), state_of(nn.BatchNorm1d(3)) | {"rows": torch.arange(3)}, tolerance=0)


def test_weights_that_do_not_match_are_refused_by_name(llama, tmp_path):
    def refusal(folder=llama, **changes):
        model = on_meta(llama, **changes)
        message = message_of(lambda: sw.load(folder, model=model))
        assert all(parameter.is_meta for parameter in model.parameters())
        return message

    assert "they lack model.layers.2.self_attn.q_proj.weight" in refusal(num_hidden_layers=3)
    assert "has no place for model.layers.1." in refusal(num_hidden_layers=1)
    assert "embed_tokens.weight is torch.float32[12, 8], but the files have F32[11, 8]" in refusal(vocab_size=12)
    assert "are tied, but differ" in refusal(saved(tmp_path / "untied", transformers.AutoModelForCausalLM, "llama"))
    assert "and model has weight, bias" in message_of(lambda: sw.load(llama, model=nn.Linear(1, 1)))
    assert "nothing else" in message_of(lambda: sw.load(llama, model=on_meta(llama), step=0))
    first, *_ = sorted(llama.glob("*.safetensors"))
    assert "is one shard of a model" in refusal(first)
    first.write_bytes(first.read_bytes()[:-1])
    assert f"{first.name} is truncated" in refusal()
    first.unlink()
    assert f"lists {first.name}" in refusal()
    (llama / "model.safetensors.index.json").unlink()
    assert "but no model.safetensors.index.json" in refusal()
    (tmp_path / "untied" / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    assert "are quantized" in refusal(tmp_path / "untied")


def rewritten(folder, change):
    """Leaves the folder with one file, which has the tensors that `change` makes of them."""
    tensors = {key: x.clone() for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}
    for file in folder.glob("model*"):
        file.unlink()
    save_file(change(tensors), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("key", ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("is_renamed", [False, True])
def test_what_the_saved_class_had_is_never_left_fresh(tmp_path, key, is_renamed):
    def change(tensors):
        tensor = tensors.pop(key)
        return tensors | ({"other.weight": tensor} if is_renamed else {})

    folder = rewritten(saved(tmp_path, transformers.AutoModelForCausalLM, "llama"), change)
    model = whole(folder)
    assert f"they lack {key}" in refused(folder, model)
    if is_renamed or key.startswith("model."):
        (folder / "config.json").unlink()
        assert f"they lack {key}" in refused(folder, model)


@pytest.mark.parametrize(
    ("family", "saver"), [("llama", transformers.AutoModelForCausalLM), ("bert", transformers.AutoModelForMaskedLM)]
)
def test_one_head_gives_way_to_another(tmp_path, family, saver):
    folder = saved(tmp_path, saver, family)
    kind, changes = transformers.AutoModelForSequenceClassification, {"num_labels": 3}
    model = on_meta(folder, kind, **changes)
    with pytest.warns(UserWarning, match="need training|does not use"):
        sw.load(folder, model=model)
    ours, theirs = (state_of(each.base_model) for each in (model, kind.from_pretrained(folder, **changes)))
    assert_same(*({key: x for key, x in each.items() if "pooler" not in key} for each in (ours, theirs)), tolerance=0)


def test_a_plain_module_may_lack_only_its_last_children(tmp_path):
    model, file = (
        nn.ModuleDict({name: nn.Linear(2, 2) for name in ("stem", "body", "head")}),
        tmp_path / "w.safetensors",
    )
    for lacking, extra in (("stem", {}), ("head.bias", {}), ("head", {"fc.weight": torch.ones(2, 2)})):
        save_file({key: x for key, x in model.state_dict().items() if not key.startswith(lacking)} | extra, file)
        assert f"they lack {lacking}" in refused(file, model)


def test_another_architecture_is_refused_though_its_keys_and_shapes_fit(llama, tmp_path):
    gemma = saved(tmp_path / "gemma", transformers.AutoModelForCausalLM, "gemma", head_dim=4, num_key_value_heads=2)
    for path in (gemma, gemma / "model.safetensors.index.json"):
        assert "of type gemma, but LlamaForCausalLM is of type llama" in refused(path, whole(llama))


@pytest.mark.parametrize(
    "changes",
    [{"rms_norm_eps": 0.5}, {"hidden_act": "relu"}, {"rope_parameters": {"rope_type": "default", "rope_theta": 2.0}}],
    ids=lambda changes: next(iter(changes)),
)
def test_other_settings_are_refused_unless_the_weights_are_named(llama, changes):
    model = whole(llama, **changes, use_cache=False, pad_token_id=0)
    assert f"other settings than the model: {next(iter(changes))} is" in refused(llama, model)
    sw.load(llama / "model.safetensors.index.json", model=model)
    assert_same(state_of(model), state_of(type(model).from_pretrained(llama, **changes)), tolerance=0)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_are_taken(llama, file):
    model, settings = on_meta(llama), json.loads((llama / file).read_text())
    (llama / "generation_config.json").unlink()
    (llama / file).write_text(json.dumps(settings | {"num_beams": 3}))
    sw.load(llama, model=model)
    assert model.generation_config.num_beams == 3
    assert model.generation_config == type(model).from_pretrained(llama).generation_config


@pytest.mark.parametrize("build", [on_meta, whole])
def test_weights_that_need_float32_get_it(tmp_path, build):
    kind = transformers.AutoModelForSeq2SeqLM
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    kind.from_config(config).half().save_pretrained(tmp_path)
    model = build(tmp_path, kind)
    sw.load(tmp_path, model=model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}
    assert_same(state_of(model), state_of(kind.from_pretrained(tmp_path)), tolerance=0)


def test_a_folder_with_a_checkpoint_too_is_loaded_by_the_name_of_either(llama):
    older, model = whole(llama), whole(llama)
    sw.save(llama, model=older, step=1)
    assert "holds both a checkpoint of sw.save and" in refused(llama, model)
    assert sw.load(llama) == sw.load(llama / ".metadata", model=model) == {"step": 1}
    assert_same(state_of(model), state_of(older), tolerance=0)
    sw.load(llama / "model.safetensors.index.json", model=model)
    assert_same(state_of(model), state_of(type(model).from_pretrained(llama)), tolerance=0)


def load_train_and_export(folder, out):
    model = on_meta(folder)
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.5), step_for((2, 1), fine_tune)
    step.lower(model, optimizer, TOKENS)
    gc.collect()  # Other tests' functions may allow the ranks unequal memory.
    sw.load(folder, model=model)
    held = sum(parameter.shard.local.untyped_storage().nbytes() for parameter in model.parameters())
    step(model, optimizer, TOKENS)
    model.save_pretrained(out, state_dict=sw.state_dict(model))
    dist.barrier()
    step(model, optimizer, TOKENS)
    return held / (4 * model.num_parameters())


def test_a_model_goes_from_files_to_shards_and_back_without_being_whole_on_a_rank(ranks, llama, tmp_path):
    held = ranks(2).run(load_train_and_export, llama, tmp_path / "out")
    assert sum(held) == pytest.approx(1) and max(held) < 0.51
    expected, tuned = (transformers.AutoModelForCausalLM.from_pretrained(f) for f in (llama, tmp_path / "out"))
    fine_tune(expected, torch.optim.SGD(expected.parameters(), lr=0.5), TOKENS)
    assert_same(state_of(tuned), state_of(expected), tolerance=1e-5)
