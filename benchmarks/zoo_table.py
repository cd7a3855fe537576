"""The zoo's models, and a batch for each. A config is the default one but for its sizes, unless `changed` says more."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from benchmarks.zoo_modules import CustomFunctions, Tagger, UNet

ROWS, LENGTH, VOCABULARY, WIDTH, HEADS, HIDDEN, IMAGE, CLASSES = 7, 12, 61, 48, 6, 72, 32, 5
Batch = Mapping[str, Any]


class Sizes(NamedTuple):
    rows: int = ROWS
    length: int = LENGTH
    image: tuple[int, int] = (IMAGE, IMAGE)


VARYING = Sizes(7, 12, (64, 96)), Sizes(2, 17, (96, 128)), Sizes(5, 9, (128, 64))
"""With two rows, one of three ranks gets none."""


@dataclass(frozen=True)
class Model:
    build: Callable[[int], nn.Module]
    """Takes the number of layers."""
    batch: Callable[[Sizes], Batch]
    """Draws from PyTorch's generator."""
    changed: Mapping[str, Any] = field(default_factory=dict)


def _text(sizes: Sizes) -> transformers.BatchEncoding:
    """Rows are padded to different lengths, and the last ones, which a slow rank gets, are mostly ignored."""
    lengths = torch.tensor([12, 11, 12, 9, 7, 3, 2])[: sizes.rows] * sizes.length // 12
    mask = torch.arange(sizes.length) < lengths[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    data = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return transformers.BatchEncoding(data)


def _classes(rows: int) -> Tensor:
    return torch.randint(CLASSES, (rows,)).masked_fill(torch.arange(rows) == rows - 1, -100)


def _images(sizes: Sizes) -> transformers.BatchFeature:
    images = torch.randn(sizes.rows, 3, *sizes.image)
    return transformers.BatchFeature({"pixel_values": images, "labels": _classes(sizes.rows)})


def _fixed_images(sizes: Sizes) -> transformers.BatchFeature:
    """For a model that takes images of one size only."""
    return _images(Sizes(sizes.rows))


def _masks(sizes: Sizes) -> Batch:
    return {**_images(sizes), "labels": torch.rand(sizes.rows, 1, *sizes.image).round()}


def _captions(sizes: Sizes) -> Batch:
    text = _text(sizes)
    return {name: text[name] for name in ("input_ids", "attention_mask")} | {
        "pixel_values": _fixed_images(sizes)["pixel_values"],
        "return_loss": True,
    }


def _speech(sizes: Sizes) -> Batch:
    return {"input_features": torch.randn(sizes.rows, 10, 32), "labels": _text(sizes)["labels"]}


def _waves(sizes: Sizes) -> Batch:
    return {"input_values": torch.randn(sizes.rows, 20 * sizes.length + 20), "labels": _classes(sizes.rows)}


_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size d_model n_embd dim embedding_size": WIDTH,
    "intermediate_size encoder_ffn_dim decoder_ffn_dim d_ff ffn_dim hidden_dim": HIDDEN,
    "num_attention_heads encoder_attention_heads decoder_attention_heads num_heads n_head n_heads": HEADS,
    "num_key_value_heads": HEADS // 2,
    "head_dim d_kv": WIDTH // HEADS,
    "max_position_embeddings n_positions max_target_positions": 32,
    "word_embed_proj_dim": WIDTH,
    "image_size": IMAGE,
    "patch_size": 8,
}
_DEPTHS = "num_hidden_layers encoder_layers decoder_layers num_layers num_decoder_layers n_layer n_layers"


def _sizes(config: Any, layers: int) -> dict[str, Any]:
    """Small values for the sizes that this kind of config has. Special tokens move into the small vocabulary."""
    defaults = config().to_dict()
    sizes = {name: size for names, size in (_SIZES | {_DEPTHS: layers}).items() for name in names.split()}
    tokens = {name: 2 for name, x in defaults.items() if name.endswith("token_id") and (x or 0) >= VOCABULARY}
    return {name: size for name, size in sizes.items() if name in defaults} | tokens


def _stock(name: str, batch: Callable[[Sizes], Batch], changed: Mapping[str, Any] = {}, **sizes: Any) -> Model:
    def build(layers: int) -> nn.Module:
        kind = getattr(transformers, name)
        return kind(kind.config_class(**_sizes(kind.config_class, layers) | sizes | dict(changed)))

    return Model(build, batch, changed)


def _classifier(family: str, batch: Callable[[Sizes], Batch] = _images, **sizes: Any) -> Model:
    return _stock(f"{family}ForImageClassification", batch, num_labels=CLASSES, **sizes)


def _clip(layers: int) -> nn.Module:
    text, vision = (_sizes(config, layers) for config in (transformers.CLIPTextConfig, transformers.CLIPVisionConfig))
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=WIDTH))


def _lora(layers: int) -> nn.Module:
    import peft  # Slow to import, and needed by this model alone.

    return peft.get_peft_model(MODELS["llama"].build(layers), peft.LoraConfig(task_type="CAUSAL_LM"))


def _encoder(layers: int) -> nn.Module:
    body = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN), layers, enable_nested_tensor=False)
    return Tagger(body, VOCABULARY, WIDTH, WIDTH)


MODELS = {
    "gpt2": _stock("GPT2LMHeadModel", _text),
    "llama": _stock("LlamaForCausalLM", _text),
    "qwen2": _stock("Qwen2ForCausalLM", _text),
    "mistral": _stock("MistralForCausalLM", _text, sliding_window=8),
    "mixtral": _stock("MixtralForCausalLM", _text),
    "bert": _stock("BertForMaskedLM", _text),
    "roberta": _stock("RobertaForMaskedLM", _text),
    "t5": _stock("T5ForConditionalGeneration", _text, decoder_start_token_id=0),
    "whisper": _stock("WhisperForConditionalGeneration", _speech, num_mel_bins=10, max_source_positions=16),
    "vit": _classifier("ViT", _fixed_images),
    "resnet": _classifier("ResNet", embedding_size=8, hidden_sizes=[16, 24], depths=[1, 2]),
    "mobilenet": _classifier("MobileNetV2", depth_multiplier=0.1),
    "encoder": Model(_encoder, _text),
    "lora": Model(_lora, _text),
    "functions": Model(lambda _: CustomFunctions(3 * IMAGE**2, WIDTH, CLASSES), _fixed_images),
    "gemma2": _stock("Gemma2ForCausalLM", _text, sliding_window=8),
    "phi": _stock("PhiForCausalLM", _text),
    "opt": _stock("OPTForCausalLM", _text),
    "gpt-neox": _stock("GPTNeoXForCausalLM", _text),
    "distilbert": _stock("DistilBertForMaskedLM", _text),
    "bart": _stock("BartForConditionalGeneration", _text),
    "convnext": _classifier("ConvNext", patch_size=4, num_stages=2, hidden_sizes=[12, 24], depths=[1, 1]),
    "swin": _classifier("Swin", patch_size=2, embed_dim=12, depths=[2, 1], num_heads=[2, 3], window_size=4),
    "clip": Model(_clip, _captions),
    "wav2vec2": _stock(
        "Wav2Vec2ForSequenceClassification",
        _waves,
        {"layerdrop": 0.0, "apply_spec_augment": False},
        conv_dim=[12, 12],
        conv_stride=[5, 2],
        conv_kernel=[10, 3],
        num_conv_pos_embeddings=8,
        classifier_proj_size=12,
        num_labels=CLASSES,
    ),
    "unet": Model(lambda _: UNet(6), _masks),
    "lstm": Model(lambda layers: Tagger(nn.LSTM(WIDTH, 20, layers), VOCABULARY, WIDTH, 20), _text),
}
