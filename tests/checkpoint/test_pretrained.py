"""Hugging Face folders load into models on the meta device as `from_pretrained` loads them, and go back again."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import shardwright as sw
from tests.checkpoint.training import message_of, step_for
from tests.oracle import assert_same, state_of

SIZES = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}


def saved(folder, kind, family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options, bos_token_id=None, eos_token_id=None)
    kind.from_config(config).save_pretrained(folder, max_shard_size="2KB")
    return folder


def on_meta(folder, kind=transformers.AutoModelForCausalLM, **changes):
    with torch.device("meta"):
        return kind.from_config(transformers.AutoConfig.from_pretrained(folder, **changes))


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
    first.write_bytes(first.read_bytes()[:-1])
    assert f"{first.name} is truncated" in refusal()
    first.unlink()
    assert f"lists {first.name}" in refusal()
    (llama / "model.safetensors.index.json").unlink()
    assert "but no model.safetensors.index.json" in refusal()
    (tmp_path / "untied" / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    assert "are quantized" in refusal(tmp_path / "untied")


def fine_tune(model, optimizer, tokens):
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


TOKENS = torch.arange(24).view(4, 6) % 11


def load_train_and_export(folder, out):
    model = on_meta(folder)
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.5), step_for((2, 1), fine_tune)
    step.lower(model, optimizer, TOKENS)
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
