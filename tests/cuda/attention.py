"""PyTorch's fused attention kernels for the stand-in's cards, and its answers about which of them a card has.

They raise where the real ones do, and also where those would read the wrong memory. They take as much of the card's
memory too. The arithmetic is done on the host, so its scores take none.
"""

import math

import torch

from tests.cuda import device

_HALVES = torch.float16, torch.bfloat16
_MOST_BLOCKS = 65535
_kernels = []


def install():
    library = torch.library.Library("aten", "IMPL")
    for kernel in flash_attention, flash_attention_backward, efficient_attention, efficient_attention_backward:
        library.impl(f"_scaled_dot_product_{kernel.__name__}", kernel, "CUDA")
    _kernels.append(library)
    torch._C._can_use_flash_attention = _can_use_flash
    torch._C._can_use_mem_efficient_attention = _can_use_efficient


def _can_use_flash(asked, debug):
    query, key, value = asked.query, asked.key, asked.value
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability() >= (8, 0)
        and query.dtype in _HALVES
        and asked.attn_mask is None
        and query.shape[3] == value.shape[3] <= 256
        and (asked.enable_gqa or query.shape[1] == key.shape[1])
        and (not asked.is_causal or query.shape[2] == key.shape[2])
    )


def _can_use_efficient(asked, debug):
    query, key, value = asked.query, asked.key, asked.value
    return (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype in _efficient_dtypes(torch.cuda.get_device_capability())
        and query.shape[1] == key.shape[1]
        and not any(x.shape[3] * x.element_size() % 16 for x in (query, value))
    )


def _efficient_dtypes(capability):
    return torch.float32, torch.float16, *[torch.bfloat16] * (capability >= (8, 0))


# ---- Flash attention


def flash_attention(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    _check_flash(query, key, value, dropout)
    output, sums = torch.empty_like(query), query.new_empty(query.shape[:3], dtype=torch.float32)
    # Its causal mask ends in the last corner, where that of `scaled_dot_product_attention` begins in the first.
    diagonal = key.shape[2] - query.shape[2] if causal else None
    _launch("flash attention", _forward, query, key, value, None, output, sums, diagonal, scale)
    state = (query.new_empty(shape, dtype=torch.uint64) for shape in (2, ()))
    return output, sums, None, None, query.shape[2], key.shape[2], *state, query.new_empty(0)


def flash_attention_backward(
    gradient, query, key, value, output, sums, starts, key_starts, queries, keys, dropout, causal, *state, scale=None
):
    _check_flash(query, key, value, dropout)
    samples, heads, _, size = query.shape
    _require(starts is None and key_starts is None, "cumulative lengths are for packed sequences")
    _require(gradient.dtype == output.dtype == query.dtype, "query, out and dout must have the same dtype")
    _require(gradient.shape == output.shape == query.shape, "out and dout must have the shape of the query")
    _require(sums.shape == query.shape[:3] and sums.is_contiguous(), "the sums would be read as if contiguous")
    is_large = torch.cuda.get_device_capability(query.device) in ((8, 0), (9, 0))
    _require(is_large or not 192 < size <= 224, "the backward pass for head dim 224 requires an A100 or H100")
    gradient, output = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (gradient, output))
    _require_aligned(gradient, output)
    results = [torch.empty_like(x) for x in (query, key, value)]
    rounded = samples, heads, _round_up(queries, 128), _round_up(size, 32 if size <= 128 else 64)
    held = [query.new_empty(rounded, dtype=torch.float32), query.new_empty(rounded[:3], dtype=torch.float32)]
    if heads != key.shape[1]:
        held.append(query.new_empty(2, samples, heads, keys, size))
    diagonal = key.shape[2] - query.shape[2] if causal else None
    saved = query, key, value, None, output, sums, gradient
    _launch("flash attention backward", _backward, *saved, *results, diagonal, scale)
    del held
    return tuple(results)


def _check_flash(query, key, value, dropout):
    _check(query, key, value, dropout)
    _require(torch.cuda.get_device_capability(query.device) >= (8, 0), "FlashAttention only supports Ampere or newer")
    _require(query.dtype in _HALVES, "FlashAttention only supports fp16 and bf16")
    _require(query.shape[3] % 8 == 0 and query.shape[3] <= 256, "head_size must be a multiple of 8, and at most 256")
    _require(key.shape == value.shape, "key and value must have the same shape")
    _require(query.shape[1] % key.shape[1] == 0, "the heads of the key must divide those of the query")


# ---- The memory-efficient kernel


def efficient_attention(query, key, value, bias, saves_sums, dropout=0.0, causal=False, *, scale=None):
    _check_efficient(query, key, value, bias, dropout)
    samples, heads, queries, _ = query.shape
    output = query.new_empty(samples, queries, heads, value.shape[3]).transpose(1, 2)
    sums = query.new_empty(samples, heads, _padded_length(queries), dtype=torch.float32)
    _launch("efficient attention", _forward, query, key, value, bias, output, sums, 0 if causal else None, scale)
    state = (torch.empty((), dtype=torch.int64) for _ in range(2))
    return output, sums if saves_sums else sums[..., :0], *state


def efficient_attention_backward(
    gradient, query, key, value, bias, output, sums, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    _check_efficient(query, key, value, bias, dropout)
    samples, heads, queries, _ = query.shape
    _require(not wanted[3], "the gradient of the bias, which has the size of the scores, is not implemented here")
    _require(gradient.dtype == output.dtype == query.dtype, "query, out and grad_out must have the same dtype")
    _require(gradient.shape == output.shape == (*query.shape[:3], value.shape[3]), "out or grad_out has a wrong shape")
    _require(queries == 1 or output.stride(2) == heads * value.shape[3], "the rows of out would be read as if packed")
    _require(sums.shape == (samples, heads, _padded_length(queries)), "the sums would be read beyond their end")
    _require(sums.dtype == torch.float32 and sums.is_contiguous(), "LSE is not correctly aligned")
    gradient = gradient.transpose(1, 2).contiguous().transpose(1, 2)
    _require_aligned(gradient, output)
    results = [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in (query, key, value)]
    held = [query.new_empty(query.shape, dtype=torch.float32), query.new_empty(query.shape[:3], dtype=torch.float32)]
    saved = query, key, value, bias, output, sums, gradient
    _launch("efficient attention backward", _backward, *saved, *results, 0 if causal else None, scale)
    del held
    return *results, None


def _check_efficient(query, key, value, bias, dropout):
    _check(query, key, value, dropout)
    _require(query.dtype in _efficient_dtypes(torch.cuda.get_device_capability(query.device)), "no kernel found")
    _require(query.shape[1] == key.shape[1], "query and key must have the same number of heads")
    _require(not any(x.shape[3] * x.element_size() % 16 for x in (query, value)), "no kernel found for the head size")
    if bias is not None:
        _require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        _require(bias.shape == (*query.shape[:3], key.shape[2]), "attn_bias: wrong shape")
        _require_aligned(bias)


def _padded_length(queries):
    return queries if torch.version.hip else _round_up(queries, 32)


# ---- What they share


def _check(query, key, value, dropout):
    _require(not dropout, "dropout from PyTorch's generator is not implemented here")
    _require(query.dim() == key.dim() == value.dim() == 4, "query, key and value must have four dimensions")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(query.device == key.device == value.device, "query, key and value must be on the same device")
    _require(key.shape[:3] == value.shape[:3] and query.shape[::3] == key.shape[::3], "the shapes do not match")
    _require(query.numel() and key.numel() and max(query.shape[:2]) <= _MOST_BLOCKS, "invalid configuration argument")
    _require_aligned(query, key, value)


def _require_aligned(*tensors):
    for x in tensors:
        _require(x.stride(3) == 1, "the last dimension must be contiguous")
        steps = [stride * x.element_size() for stride, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1]
        _require(not any(step % 16 for step in (x.data_ptr(), *steps)), "a tensor is not correctly aligned")


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _round_up(size, multiple):
    return size + -size % multiple


def _launch(name, work, *arguments):
    def on_host(x):
        if not isinstance(x, torch.Tensor):
            return x
        return device.memory_at(x.data_ptr())[1].view(x.dtype).as_strided(x.shape, x.stride())

    with device.on_the_card():
        views = [*map(on_host, arguments)]
    device.launch(name, lambda: work(*views))


def _scores(query, key, bias, diagonal, scale):
    """The causal mask comes before the scale."""
    scores = query.float() @ _repeated(key, query).mT
    if diagonal is not None:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool).triu(diagonal + 1), -math.inf)
    return scores * scale + (0 if bias is None else bias)


def _repeated(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _forward(query, key, value, bias, output, sums, diagonal, scale):
    """The kernels work in powers of two, so a mask of the lowest float overflows. A row of -inf gives zeros."""
    scores = _scores(query, key, bias, diagonal, scale) * math.log2(math.e) * math.log(2)
    row_sums = scores.logsumexp(3).nan_to_num(math.nan, math.inf, 0)
    weights = scores.softmax(3).masked_fill((scores == -math.inf).all(3, keepdim=True), 0)
    output.copy_(weights.to(query.dtype).float() @ _repeated(value, query))
    sums.fill_(math.inf)[..., : query.shape[2]] = row_sums


def _backward(query, key, value, bias, output, sums, gradient, of_query, of_key, of_value, diagonal, scale):
    weights = (_scores(query, key, bias, diagonal, scale) - sums[..., : query.shape[2], None]).exp()
    gradient = gradient.float()
    of_scores = weights * (gradient @ _repeated(value, query).mT - (gradient * output).sum(3, keepdim=True)) * scale
    of_query.copy_(of_scores @ _repeated(key, query))
    for result, each in (of_key, of_scores.mT @ query.float()), (of_value, weights.mT @ gradient):
        result.copy_(each.unflatten(1, (key.shape[1], -1)).sum(2))
