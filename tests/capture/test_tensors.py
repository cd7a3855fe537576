"""The step sees a tensor's class, attributes, hooks and strides, and results share memory as in eager code."""

import contextlib
import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.nn.attention.bias import causal_lower_right
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from shardwright.capture import fakification
from tests.capture.guards.test_guards import jit
from tests.oracle import cluster


def both(scenario, **options):
    results = []
    for wrap in (sw.jit(**{"backend": "reference", "tune": 0} | options), lambda function: function):
        torch.manual_seed(0)
        results.append(scenario(wrap))
    torch.testing.assert_close(*results)


class Scaled(nn.Parameter):
    def effective(self):
        return self * self.scale


class Shifted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result + 1 if function is torch.Tensor.sin else result


@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward outside"])
def test_a_parameter_keeps_its_class_and_attributes(inside):
    def scenario(wrap):
        def loss(model, x):
            total = (model.weight.effective() * model.weight.mask * x).sum() * isinstance(model.weight, Scaled)
            return total.backward() if inside else total

        model, step = nn.Module(), wrap(loss)
        model.weight = Scaled(torch.randn(3))
        for model.weight.scale in (1.0, 1.0, 1.0, 3.0):
            model.weight.mask = torch.rand(3) < 0.7
            result = step(model, torch.randn(3))
            inside or result.backward()
        return model.weight.grad

    both(scenario)


def test_attributes_that_the_step_sets_are_set():
    def step(weight, x):
        weight.last = x * 2
        (result := x + 1).tag = "result"
        return result

    weight, compiled = nn.Parameter(torch.ones(2)), jit(step)
    for x in torch.randn(3, 2):
        assert compiled(weight, x).tag == "result" and torch.equal(weight.last, x * 2)


@pytest.mark.parametrize("backend", ["reference", "c"])
def test_a_subclass_keeps_its_overrides_and_passes_on_its_class(backend):
    def scenario(wrap):
        step, x = wrap(lambda x, w: ((x @ w).sin(), w.as_subclass(Shifted).sin())), torch.randn(3, 3)
        results = [y for given in (x, x.as_subclass(Shifted), x) for y in step(given, x + 1)]
        return [type(y) is Shifted for y in results], [y.as_subclass(torch.Tensor) for y in results]

    both(scenario, backend=backend)


def test_a_causal_bias_masks_whether_it_is_passed_in_or_made_inside():
    def scenario(wrap):
        query, key = torch.randn(1, 2, 3, 4), torch.randn(1, 2, 7, 4)
        given = wrap(lambda q, k, bias: F.scaled_dot_product_attention(q, k, k, bias))
        made = wrap(lambda q, k: F.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7)))
        return given(query, key, causal_lower_right(3, 7)), made(query, key)

    both(scenario)


def test_a_wrapper_subclass_is_refused_by_name_wherever_it_lies():
    pair = TwoTensor(torch.ones(2), torch.zeros(2))
    model = nn.Module()
    model.weight = nn.Parameter(pair)
    for call in (
        lambda: jit(lambda x: x * 2)(pair),
        lambda: jit(lambda: pair * 2)(),
        lambda: jit(lambda m: m.weight * 2)(model),
    ):
        with pytest.raises(sw.Error, match="is a TwoTensor, a tensor subclass"):
            call()
    assert jit(lambda x, unused: x + 1)(torch.ones(()), pair) == 2


def test_gradients_accumulate_in_their_own_dtype():
    def scenario(wrap):
        model, step = nn.Linear(1, 1, bias=False).bfloat16(), wrap(lambda m, x: [m(row).backward() for row in x])
        totals = []
        for model.weight.grad_dtype in (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.float32):
            step(model, torch.tensor([[256.0], [1], [1], [1], [1]]).bfloat16())
            totals.append(model.weight.grad)
            model.zero_grad()
        return totals

    both(scenario)


def test_hooks_on_an_accumulator_come_and_go():
    def scenario(wrap):
        model, step = (
            nn.Linear(2, 1),
            wrap(lambda m, x: torch.autograd.backward(m(x)) or (m.weight.grad * 1, m.zero_grad())),
        )
        results = [step(model, torch.ones(2)) for _ in range(3)]
        node = torch.autograd.graph.get_gradient_edge(model.weight).node
        with node.register_prehook(lambda gradients: (gradients[0] / 2,)):
            results += [step(model, torch.ones(2)) for _ in range(3)]
        return [*results, step(model, torch.ones(2))]

    both(scenario)


def test_a_hook_that_the_step_leaves_on_a_parameter_is_refused():
    with pytest.raises(sw.Error, match=r"leaves a hook on model\.weight"):
        jit(lambda model: model.weight.register_hook(torch.neg) and None)(nn.Linear(1, 1))


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result / 2 if function in (torch.mm, torch.Tensor.sin) else result


class Negating(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return -result if op is torch.ops.aten.mm.default else result


def rounding():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: (x * 4).round(), lambda x: x / 4)


@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward outside"])
@pytest.mark.parametrize("around", [Halving, rounding])
def test_what_surrounds_a_call_applies_once_in_it(around, inside):
    def scenario(wrap):
        def loss(x):
            total = torch.mm(x, x).sin().sum()
            return total.backward() if inside else total

        step, x = wrap(loss), torch.randn(3, 3, requires_grad=True)
        for context in (contextlib.nullcontext, around, around, contextlib.nullcontext):
            with context():
                result = step(x)
            inside or result.backward()
        return x.grad

    both(scenario)


def test_a_dispatch_mode_sees_the_steps_ops_even_after_a_shortcut():
    def scenario(wrap):
        step, x = wrap(lambda x: (x @ x).exp()), torch.randn(3, 3)
        results = [step(x) for _ in range(4)]
        with Negating():
            return [*results, step(x)]

    both(scenario)


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x.view_as(x)), staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, model: (x[1:], x.T),
        lambda x, model: (x.add_(1)[0], x.view(torch.int32)[1, :1].view(torch.float32)),
        lambda x, model: (model.weight.detach()[0], model.bias.data),
        lambda x, model: (y := x * 2, y[1], y.detach()),
        lambda x, model: ((y := x * 2)[1:], y[:-1]),
        lambda x, model: (model(x).sum().backward() or model.weight.grad, model.bias.grad[1:]),
        lambda x, model: (setattr(model, "kept", x * 3) or model.kept[0],),
    ],
)
def test_a_result_that_is_a_view_in_eager_code_is_one(function):
    def scenario(wrap):
        step, model, seen = wrap(function), nn.Linear(4, 2), []
        for _ in range(3):
            results = step(x := torch.randn(4, 4)[1:], model)
            for result in results:
                result.mul_(2)
            seen.append(copy.deepcopy([results, x, [(p, p.grad) for p in model.parameters()], vars(model).get("kept")]))
        return seen

    both(scenario)


@pytest.mark.parametrize("view", [lambda x: x.T[1:], Reversed.apply], ids=["plain", "custom"])
def test_a_view_that_needs_a_gradient_shares_memory_and_gets_it(view):
    def scenario(wrap):
        x = torch.randn(2, 3, requires_grad=True)
        y = wrap(lambda x: view(x))(x)
        return y.untyped_storage().data_ptr() == x.data_ptr(), torch.autograd.grad(y.sin().sum(), x)

    both(scenario)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.roll(1, 0),
        lambda x: F.pad(x, (1,) * 6, "reflect"),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: 2**x,
        lambda x: F.logsigmoid(x),
        lambda x: F.batch_norm(x.mT, None, None, training=True),
    ],
)
def test_the_step_sees_eagers_strides(op):
    x = torch.randn(4, 6, 4, 4).contiguous(memory_format=torch.channels_last)
    both(lambda wrap: wrap(lambda x: (op(x).stride(), op(x)))(x))


def test_a_write_through_a_view_of_memory_with_gaps():
    def loss(x):
        y = x.tanh().clone()
        y[1:] += x[:-1]
        return y.square().sum()

    both(lambda wrap: wrap(func.vmap(func.grad(loss), in_dims=1))(torch.randn(5, 3)))


def test_verify_notices_an_override_that_capture_would_lose(monkeypatch):
    def step(model, x):
        model(x.sin()).sum().backward()

    model, x = nn.Linear(3, 1), torch.randn(3).as_subclass(Shifted)
    node = torch.autograd.graph.get_gradient_edge(model.weight).node
    node.register_prehook(lambda gradients: (gradients[0] / 2,))
    with Halving():
        assert sw.verify(jit(step), model, x)
    monkeypatch.setattr(fakification, "with_class", lambda fake, kind: fake)
    assert not sw.verify(jit(step), model, x)


ON_ANOTHER_DEVICE = """
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
import shardwright as sw
from shardwright.capture import Frame, capture

_setup_privateuseone_for_python_backend("card")
torch.card.get_amp_supported_dtype = lambda: [torch.float16]
autocast, anything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
anything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

def narrow(*operands):
    with torch.autocast("card", enabled=False):
        return torch.nn.functional.linear(*(x.half() for x in operands))

autocast.impl("linear", narrow, "AutocastPrivateUse1")

def step(model, optimizer, x):
    with torch.autocast("card", torch.float16):
        y = model(x)
    (y * torch.arange(4)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return y

model = torch.nn.Linear(4, 4)
frame = Frame(step, dict(model=model, optimizer=torch.optim.AdamW(model.parameters()), x=torch.ones(3, 4)))
for device in (None, torch.device("card", 0)):
    steady = capture(frame, lambda named: step(**named), device=device).steady
    homes = {device.type for _, device in steady.layouts} | {output.device.type for output in steady.outputs}
    print(steady.program.outputs[0].dtype, *homes)
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch serves one kind of accelerator at a time")
def test_a_model_on_the_host_is_captured_as_on_the_device_where_it_will_run():
    """A device that is written in Python stands in for a GPU. It cannot be taken away again, hence the process."""
    done = subprocess.run([sys.executable, "-c", ON_ANOTHER_DEVICE], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["torch.float32 cpu", "torch.float16 cpu"], done.stderr


def return_split_state():
    def step(model, x):
        model(x).square().sum().backward()
        return model.weight.grad, model.weight.detach()[1:]

    torch.manual_seed(0)
    model, x = nn.Linear(16, 24), torch.randn(6, 16)
    twin, compiled = copy.deepcopy(model), sw.parallelize(step, cluster=cluster([5, 3, 2]), backend="reference")
    first = compiled(model, x)
    torch.testing.assert_close([y.clone() for y in first], step(twin, x))
    with pytest.raises(sw.Error, match=r"sw\.gather"):
        first[0].mul_(0.1)
    compiled(model, x)
    with pytest.raises(sw.Error, match=r"sw\.gather"):
        first[0].sum()
    sw.gather(model)
    torch.testing.assert_close(first, step(twin, x))
    return first[0].data_ptr() == model.weight.grad.data_ptr()


def test_a_result_that_shares_memory_with_split_state_is_never_stale(ranks):
    assert ranks(3).run(return_split_state) == [True] * 3
