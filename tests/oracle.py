"""Eager PyTorch as the oracle: with our generator in place of its own, and ways to compare whole training states."""

import contextlib
import math
from unittest import mock

import torch
import torch.nn.functional as F

import shardwright as sw
from shardwright.ops.random import threefry


def cluster(speeds, bandwidth="1000 GB/s", latency="1 ns", memory="16 GiB", bytes_per_flop=4):
    """Slow devices and fast links by default, so that even a tiny model is worth splitting. Speeds are in MFLOP/s."""
    hosts = [
        {"flops": f"{s} MFLOP/s", "memory": memory, "memory_bandwidth": f"{s * bytes_per_flop} MB/s"} for s in speeds
    ]
    return sw.Cluster.from_dict({"hosts": hosts, "network": {"bandwidth": bandwidth, "latency": latency}})


@contextlib.contextmanager
def our_generator():
    """Within one eager step, dropout draws what a compiled step draws: the seed once, and then a key for each mask."""
    keys = []

    def dropout(x, p=0.5, training=True, inplace=False):
        if not training or p == 0:
            return x
        keys.append(keys[-1] + 1 if keys else torch.randint(1 << 62, ()))
        kept = threefry(keys[-1], torch.arange(x.numel()).view(x.shape)) < int((1 - p) * 2**32)
        return x * kept * (1 / (1 - p))

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        return dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p) @ value

    library = F.scaled_dot_product_attention

    def choose(*args, **kwargs):
        return (attention if kwargs.get("dropout_p") else library)(*args, **kwargs)

    with mock.patch.object(F, "dropout", dropout), mock.patch.object(F, "scaled_dot_product_attention", choose):
        yield


@contextlib.contextmanager
def no_narrowing():
    """Hugging Face models cast to float32 for norms and losses. This keeps a float64 model in float64 throughout."""
    to = torch.Tensor.to

    def wide(argument):
        return torch.float64 if argument is torch.float32 else argument

    def to_wide(self, *args, **kwargs):
        return to(self, *map(wide, args), **{name: wide(value) for name, value in kwargs.items()})

    with mock.patch.object(torch.Tensor, "to", to_wide), mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
        yield


def state_of(model, optimizer=None):
    """Copies of the parameters, buffers, gradients and optimizer state, by name."""
    state = dict(model.named_buffers())
    for name, parameter in model.named_parameters():
        state[name] = parameter
        state |= {} if parameter.grad is None else {f"{name}.grad": parameter.grad}
        state |= {f"{name}.{key}": x for key, x in (optimizer.state.get(parameter, {}) if optimizer else {}).items()}
    return {name: torch.as_tensor(x).detach().clone() for name, x in state.items() if x is not None}


def assert_same(actual, expected, tolerance=1e-9):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(
            actual[name], tensor, rtol=tolerance, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )
