"""Turns PyTorch's own samples of each op into trials."""

import collections
import functools
import itertools
import random
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from tests.ops.trials import Trial

# The import would forbid every other test of this process to set the flags in `torch.backends`.
with mock.patch.object(torch.backends, "disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db

NAMES = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min conj_physical cos cosh div eq erf erfc
    exp exp2 expm1 float_power floor floor_divide fmod frac ge gt isclose isfinite isinf isnan isneginf isposinf le
    lerp lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum mul
    nan_to_num ne neg pow reciprocal remainder round rsqrt rsub sgn sigmoid sign sin sinh sqrt square sub tan tanh
    trunc where xlogy __rdiv__ __rmod__ __rpow__ hypot copysign signbit logaddexp polar real imag conj angle
    view_as_real view_as_complex bfloat16 bool byte char double float half int long short cfloat

    F.celu F.elu F.gelu F.glu F.hardshrink F.hardsigmoid F.hardswish F.hardtanh F.leaky_relu F.logsigmoid F.mish
    F.prelu F.relu F.relu6 F.selu F.silu F.softplus F.softshrink F.threshold

    all amax amin aminmax any argmax argmin linalg.vector_norm logsumexp max mean min nansum norm std std_mean sum
    sum_to_size var var_mean cummax cummin cumprod cumsum logcumsumexp sort topk flip roll

    softmax log_softmax _softmax_backward_data torch.ops.aten._safe_softmax.default F.batch_norm F.group_norm
    F.instance_norm F.layer_norm F.normalize F.rms_norm native_batch_norm _native_batch_norm_legit
    native_group_norm native_layer_norm native_dropout_backward

    F.binary_cross_entropy F.binary_cross_entropy_with_logits F.cross_entropy F.huber_loss F.kl_div F.l1_loss
    F.mse_loss F.nll_loss F.smooth_l1_loss

    addmm addmv addr baddbmm bmm dot einsum matmul mm mv F.linear F.conv1d F.conv2d F.conv3d F.conv_transpose1d
    F.conv_transpose2d F.scaled_dot_product_attention F.adaptive_avg_pool2d F.adaptive_max_pool2d F.avg_pool2d
    F.max_pool2d F.max_pool3d F.interpolate F.pad F.pixel_shuffle F.pixel_unshuffle F.unfold F.grid_sample fft.rfft

    alias_copy as_strided as_strided_copy as_strided_scatter cat chunk clone constant_pad_nd contiguous diagonal expand
    expand_copy flatten movedim
    permute repeat reshape select select_scatter slice slice_scatter split split_with_sizes squeeze squeeze_copy stack
    t t_copy transpose transpose_copy tril triu unbind unfold unsafe_split unsqueeze unsqueeze_copy view

    __getitem__ F.embedding gather index_add index_copy index_put index_select scatter scatter_add
    scatter_reduce take_along_dim

    arange eye fill full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zero_ zeros zeros_like
""".split()  # noqa: SIM905

_KINDS = (
    (torch.float64,),
    (torch.int64, torch.bool, torch.uint8, torch.int32, torch.int8, torch.int16),
    (torch.float32,),
    (torch.bfloat16, torch.float16),
)
_LARGEST = 20_000


def opinfos(name):
    """The op's entries, one for each of its variants."""
    found = [info for info in op_db if info.name == name.replace("F.", "nn.functional.")]
    return [info for info in found if info.variant_test_name not in ("nuc", "triton_optimized", "partial_views")]


@functools.cache
def trials_of(name, count):
    """A fixed selection of `count` trials for each variant, which takes turns among the kinds of dtype."""
    return [trial for info in opinfos(name) for trial in itertools.islice(_shuffled_trials(info), count)]


def _shuffled_trials(info):
    generator, supported = random.Random(info.full_name), info.supported_dtypes("cpu")
    kinds = [*_KINDS, *[(torch.complex128, torch.complex64)] * _is_elementwise(info)]
    kinds = [own for kind in kinds if (own := [dtype for dtype in kind if dtype in supported])]
    streams = [
        _alternate([_trials_in(info, dtype, generator) for dtype in generator.sample(kind, len(kind))])
        for kind in kinds
    ]
    return _alternate(streams)


def _is_elementwise(info):
    return type(info).__name__.endswith("UfuncInfo") or info.name in ("view_as_real", "where", "lerp")


def _alternate(streams):
    waiting = collections.deque(streams)
    while waiting:
        stream = waiting.popleft()
        for item in itertools.islice(stream, 1):
            yield item
            waiting.append(stream)


def _trials_in(info, dtype, generator):
    torch.default_generator.manual_seed(generator.getrandbits(32))
    samples = list(enumerate(itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), 300)))
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    # Attention's fused kernel differentiates from its rounded output, and eager does not always choose that kernel.
    differentiable &= not ("attention" in info.name and dtype.itemsize == 2)
    for position, sample in generator.sample(samples, len(samples)):
        tensors = [x for x in pytree.tree_leaves([sample.input, sample.args]) if isinstance(x, torch.Tensor)]
        if sample.kwargs.get("dropout_p") or sample.kwargs.get("sparse") or any(map(_is_unwieldy, tensors)):
            continue
        forms = {"plain": info.op}
        if dtype != torch.float64:
            if info.inplace_variant and not sample.broadcasts_input:
                reshapes = info.name in ("as_strided", "squeeze", "unsqueeze", "t", "transpose")
                forms["in place"] = (
                    functools.partial(_on_clone, info.inplace_variant) if reshapes else info.inplace_variant
                )
            forms |= {"out": functools.partial(_with_out, info.op)} if info.supports_out else {}
        for form in [*generator.sample(list(forms), 1), "plain"]:
            gaps, variable = generator.random() < 0.25 and "strided" not in info.name, generator.random() < 0.5
            gaps &= not ("batch_norm" in info.name and form == "out")  # There, eager disagrees with itself.
            own = sample.noncontiguous() if gaps else sample
            label = f"{info.full_name} {dtype} sample {position} {form}" + " with gaps" * gaps + " variable" * variable
            # The gradient of what is written under a mask has a shape that depends on the mask.
            masked = info.name == "index_put" and any(x.dtype == torch.bool for x in tensors)
            backward = differentiable and form == "plain" and not masked
            trial = Trial(label, forms[form], (own.input, *own.args), own.kwargs, backward, variable)
            if trial.expected is not None:
                yield trial
                break


def _is_unwieldy(x):
    return x.numel() > _LARGEST or x.layout != torch.strided


def _on_clone(op, x, *args, **kwargs):
    """A compiled function may not change the shape of its arguments."""
    return op(x.clone(), *args, **kwargs)


def _with_out(op, *args, **kwargs):
    out = pytree.tree_map(lambda x: torch.full_like(x, 3), op(*args, **kwargs))
    op(*args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out)
    return out
