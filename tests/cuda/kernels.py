"""The kernels that only CUDA has, made of others. Each of those counts as a launch."""

import re

import torch

from tests.cuda import device

_library = torch.library.Library("aten", "IMPL")


def _product(left, right, out_dtype, out=None):
    if left.dtype == torch.bfloat16 != out_dtype and device.card(left.device.index).capability < (8, 0):
        raise RuntimeError("a bfloat16 product with a float32 result needs compute capability 8.0 or higher")
    return torch.matmul(left.to(out_dtype), right.to(out_dtype), out=out)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    enter, forget, new, show = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    enter, forget, new, show = gates = enter.sigmoid(), forget.sigmoid(), new.tanh(), show.sigmoid()
    cell = forget * cell + enter * new
    return show * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_cell_backward(of_hidden, of_cell, before, after, gates, has_bias):
    enter, forget, new, show = gates.chunk(4, 1)
    of_hidden, of_cell = (torch.zeros_like(after) if x is None else x for x in (of_hidden, of_cell))
    of_cell = of_cell + of_hidden * show * (1 - after.tanh() ** 2)
    slopes = new * enter * (1 - enter), before * forget * (1 - forget), enter * (1 - new**2)
    of_gates = torch.cat([*(of_cell * slope for slope in slopes), of_hidden * after.tanh() * show * (1 - show)], 1)
    return of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, h[2]], 1)


def _gru_cell_backward(gradient, saved, has_bias):
    reset, keep, new, hidden, recalled = saved.chunk(5, 1)
    of_new = gradient * (1 - keep) * (1 - new**2)
    of_gates = of_new * recalled * reset * (1 - reset), gradient * (hidden - new) * keep * (1 - keep)
    sides = torch.cat([*of_gates, of_new], 1), torch.cat([*of_gates, of_new * reset], 1)
    return *sides, gradient * keep, *(side.sum(0) if has_bias else None for side in sides)


def install():
    kernels = dict.fromkeys(("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out"), _product) | {
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    }
    kernels |= {
        name: lambda *_: False for name in torch._C._dispatch_get_all_op_names() if re.search("_use_.*_ctc", name)
    }
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "CUDA")
