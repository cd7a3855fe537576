"""Under PEFT, a load gives what `from_pretrained` and PEFT's own functions give, and PEFT opens what we save."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwright as sw
from tests.checkpoint.folders import TOKENS, fine_tune, on_meta, refused, saved, whole
from tests.checkpoint.training import message_of, step_for
from tests.oracle import assert_same, state_of

KIND = transformers.AutoModelForCausalLM


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options)


CONFIGS = {
    "lora": lora(),
    "dora": lora(use_dora=True),
    "copied head": lora(modules_to_save=["lm_head"]),
    "tokens": lora(trainable_token_indices=[1, 3]),
    "ia3": peft.IA3Config(),
}


def wrapped(model, config):
    return peft.get_peft_model(model, copy.deepcopy(config))


def injected(model, config):
    model.add_adapter(copy.deepcopy(config))
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"), KIND, "llama", initializer_range=0.5)


def trained(base, config, folder):
    model = wrapped(KIND.from_pretrained(base), config)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def assert_same_logits(model, expected):
    torch.testing.assert_close(model.eval()(TOKENS).logits, expected.eval()(TOKENS).logits)


@pytest.mark.parametrize(("build", "adapt"), [(whole, injected), (on_meta, wrapped)])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_base_weights_load_under_a_new_adapter(base, config, build, adapt):
    model, expected = adapt(build(base), config), adapt(KIND.from_pretrained(base), config)
    parameters = list(model.parameters())
    sw.load(base, model=model)
    assert all(before is after for before, after in zip(parameters, model.parameters(), strict=True))
    ours, theirs = state_of(model), state_of(expected)
    for key in [key for key in ours if "lora_A" in key]:
        assert 0.5 < ours.pop(key).std() / theirs.pop(key).std() < 2
    assert_same(ours, theirs, tolerance=1e-6)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("build", "adapt"), [(whole, wrapped), (on_meta, injected), (on_meta, lambda model, _: model)])
@pytest.mark.parametrize(
    "config", [*CONFIGS.values(), lora(target_modules=["embed_tokens"])], ids=[*CONFIGS, "embedding"]
)
def test_an_adapters_folder_loads_with_the_base_that_it_names(base, tmp_path, config, build, adapt):
    expected, model = trained(base, config, tmp_path), adapt(build(base), config)
    sw.load(tmp_path, model=model)
    assert_same_logits(model, expected)


def test_a_prompt_loads(base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    expected = trained(base, config, tmp_path)
    with torch.device("meta"):
        model = wrapped(on_meta(base), config)
    sw.load(tmp_path, model=model)
    assert_same_logits(model, expected)


def test_an_adapter_beside_the_weights_is_added_as_from_pretrained_adds_it(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "both")
    trained(base, lora(), folder)
    model, expected = whole(base), KIND.from_pretrained(folder)
    sw.load(folder, model=model)
    assert_same(state_of(model), state_of(expected), tolerance=0)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert_same_logits(model, expected)


def test_a_loaded_base_stays_under_an_adapter_and_a_random_one_is_refused(base, tmp_path):
    gone = shutil.copytree(base, tmp_path / "gone")
    expected = trained(gone, lora(), tmp_path / "adapter")
    shutil.rmtree(gone)
    model = wrapped(whole(base), lora())
    assert "Load the base model first" in refused(tmp_path / "adapter", model)
    file, empty = tmp_path / "adapter" / "adapter_model.safetensors", wrapped(on_meta(base), lora())
    assert "have no values" in message_of(lambda: sw.load(file, model=empty))
    sw.load(base, model=model)
    sw.load(tmp_path / "adapter", model=model)
    assert_same_logits(model, expected)
    sw.load(base, model=model)
    assert_same_logits(model, expected)


def test_an_adapter_that_does_not_match_is_refused_by_name(base, tmp_path):
    def refusal(**options):
        return refused(tmp_path, wrapped(whole(base), lora(**options)))

    trained(base, lora(), tmp_path)
    assert "lora_alpha is 8 there and 4 here" in refusal(lora_alpha=4)
    assert "they lack model.layers.0.self_attn.k_proj.lora_A" in refusal(target_modules=["q_proj", "k_proj", "v_proj"])
    assert "no place for model.layers.0.self_attn.v_proj.lora_A" in refusal(target_modules=["q_proj"])
    file, plain = tmp_path / "adapter_model.safetensors", whole(base)
    save_file({key: x.clone() for key, x in list(load_file(file).items())[1:]}, file)
    assert "they lack" in refused(tmp_path, plain)
    assert not hasattr(plain, "peft_config") and all(x.requires_grad for x in plain.parameters())
    file.unlink()
    assert "adapter_model.safetensors is missing" in refusal()


def test_base_weights_are_refused_where_an_adapter_would_be_stale(base, tmp_path):
    assert "computed from the base weights" in refused(base, wrapped(whole(base), lora(init_lora_weights="pissa")))
    for name in ("dora", "copied head", "tokens"):
        assert "has been trained, loaded or split" in refused(base, trained(base, CONFIGS[name], tmp_path))
    merged = trained(base, lora(), tmp_path)
    merged.merge_adapter()
    assert "unmerge_adapter" in refused(base, merged)


@pytest.mark.parametrize("adapt", [wrapped, injected])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_peft_opens_a_saved_adapter_and_other_files_stay(base, tmp_path, config, adapt):
    expected, model = trained(base, config, tmp_path), adapt(whole(base), config)
    sw.load(tmp_path, model=model)
    trained(base, lora(r=1), tmp_path)
    (tmp_path / "README.md").write_text("mine")
    names = set(tmp_path.iterdir())
    sw.save_adapter(tmp_path, model)
    assert set(tmp_path.iterdir()) == names and (tmp_path / "README.md").read_text() == "mine"
    assert_same_logits(peft.AutoPeftModel.from_pretrained(tmp_path), expected)
    assert "has none" in message_of(lambda: sw.save_adapter(tmp_path, whole(base)))


def load_train_and_save(base, start, out):
    model = wrapped(on_meta(base), lora(modules_to_save=["lm_head"]))
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.1)
    sw.load(base, model=model)
    for _ in range(2):  # The second load meets the shards of a plan.
        sw.load(start, model=model)
        step_for((2, 1), fine_tune)(model, optimizer, TOKENS)
    sw.save_adapter(out, model)
    bare = on_meta(base)
    sw.load(start, model=bare)
    return sw.state_dict(bare)


def test_an_adapter_goes_from_peft_to_the_ranks_and_back(ranks, base, tmp_path):
    expected = trained(base, lora(modules_to_save=["lm_head"]), tmp_path / "start")
    started, _ = ranks(2).run(load_train_and_save, base, tmp_path / "start", tmp_path / "out")
    assert_same(started, expected.get_base_model().state_dict(), tolerance=0)
    fine_tune(expected, torch.optim.SGD(expected.parameters(), lr=0.1), TOKENS)
    assert_same(state_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")), state_of(expected), 1e-5)
