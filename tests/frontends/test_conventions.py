"""Every way to call a function works on the compiled one, which also keeps its name, its kind and its types."""

import collections
import copy
import dataclasses
import functools
import inspect
import pickle
import types
import typing

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import shardwright as sw
from tests.oracle import assert_same, state_of

jit = functools.partial(sw.jit, backend="reference")
X, Y = torch.arange(12.0).view(3, 4).sin(), torch.arange(12.0).view(3, 4).cos()


def check(function, *calls, programs=None, **options):
    """Each call is a tuple of arguments, the last of which may be a dictionary of keywords."""
    compiled = jit(function, **options)
    for call in calls:
        args, kwargs = (call[:-1], call[-1]) if type(call[-1]) is dict else (call, {})
        actual, expected = compiled(*args, **kwargs), function(*args, **kwargs)
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        torch.testing.assert_close(pytree.tree_leaves(actual), pytree.tree_leaves(expected))
    assert programs in (None, len(compiled._runners))


class Pair:
    def __init__(self, first, second, tag="plain"):
        self.first, self.second, self.tag = first, second, tag


class Box:
    def __init__(self, inside):
        self.inside = inside


class Nested:
    def __init__(self, x):
        self._box = Box([Box(x)])

    def __getitem__(self, _):
        return self._box.inside[0].inside


pytree.register_pytree_node(Pair, lambda p: ([p.first, p.second], p.tag), lambda items, tag: Pair(*items, tag))
pytree.register_pytree_node(Nested, lambda n: ([n[0]], None), lambda items, _: Nested(*items))


def test_registered_types_are_arguments_and_results():
    def function(pair):
        return Pair(pair.first * pair.second, pair.second + (pair.tag == "plain"), pair.tag)

    pairs = [Pair(X, Y), Pair(Y, X), Pair(X, Y, "other"), Pair(X, 2.0), Pair(Y, 3.0)]
    check(function, *[(pair,) for pair in pairs], programs=3)
    check(lambda nested: Nested(nested[0] * 2), (Nested(X),), (Nested(Y),), programs=1)


@pytest.mark.parametrize(("base", "contents"), [(list, [X]), (dict, {0: X}), (collections.UserList, [X])])
def test_the_attributes_of_a_container_are_arguments_too(base, contents):
    kind = type("Scaled", (base,), {})
    containers = [kind(contents) for _ in range(4)]
    for container, scale in zip(containers, (2.0, 3.0, Y, -Y), strict=True):
        container.scale = scale
    check(lambda held: held[0] * held.scale, *[(container,) for container in containers], programs=2)


@pytest.mark.parametrize("view", [types.MappingProxyType, collections.ChainMap, dict.values])
def test_a_view_of_a_dictionary_follows_it(view):
    contents = {"x": X}
    compiled, held = jit(lambda held: sum(held.values() if hasattr(held, "values") else held) * 2), view(contents)
    for contents["x"] in (X, Y):
        torch.testing.assert_close(compiled(held), contents["x"] * 2)


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}])
def test_dataclasses_are_arguments_and_results(options):
    kind = dataclasses.make_dataclass("Batch", ["x", "scale", "name"], **options)
    compiled = jit(lambda batch: dataclasses.replace(batch, x=batch.x * batch.scale))
    for batch in (kind(X, 2.0, "a"), kind(Y, 3.0, "a")):
        result = compiled(batch)
        assert (type(result), type(result.scale), result.scale, result.name) == (kind, float, batch.scale, "a")
        torch.testing.assert_close(result.x, batch.x * batch.scale)
    assert len(compiled._runners) == 1


def test_each_kind_of_parameter():
    def function(a, /, b=2.0, *rest, c, d=Y, **extra):
        return a * b + sum(rest) + c + d + extra.get("a", 0) - extra.get("rest", 0)

    calls = (X, {"c": 1}), (X, 3.0, Y, X, {"c": X, "a": Y, "rest": 2}), (X, {"b": Y, "c": 1, "d": X})
    check(function, *calls)
    check(torch.no_grad()(function), *calls)
    check(functools.partial(function, X, c=Y), (Y,), (Y, {"c": X}))
    check(torch.add, (X, Y, {"alpha": 2}))


@pytest.mark.parametrize("wrap", [lambda function: function, torch.no_grad()])
def test_static_arguments_are_plain_numbers_however_they_are_passed(wrap):
    def function(x, count, *, dims=(0,)):
        assert type(count) is int
        return (x * count).sum(dims)

    check(wrap(function), (X, 2), (Y, 2), (X, {"count": 3, "dims": [1]}), programs=2, static_argnames=("count", "dims"))
    with pytest.raises(sw.Error, match="no such argument"):
        jit(wrap(function), static_argnames="counts")


def test_a_decorator_beneath_sees_the_call_as_it_was_made():
    def scaled(x, scale, shift=1.0):
        return x * scale + shift

    @functools.wraps(scaled)
    def wrapper(*args, twice=False, **kwargs):
        return scaled(*args, scale=3.0, **kwargs) * (1 + twice) + 10 * len(args) + 100 * len(kwargs)

    check(wrapper, (X,), (X, {"twice": True}), ({"x": X, "shift": 2.0},))


def test_closed_over_tensors_are_read_on_each_call():
    weight = X.clone()
    compiled = jit(lambda x: x * weight)
    torch.testing.assert_close(compiled(Y), Y * X)
    weight.mul_(2)
    torch.testing.assert_close(compiled(Y), Y * 2 * X)
    weight = -Y
    torch.testing.assert_close(compiled(Y), -Y * Y)
    assert len(compiled._runners) == 1


class Model(nn.Module):
    """A layer and a norm."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 2), nn.BatchNorm1d(2)

    def forward(self, x, power=1):
        return self.norm(self.linear(x)) ** power

    @jit
    def scaled(self, x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        """Skips the norm."""
        return self.linear(x) * scale

    @classmethod
    @jit
    def doubled(cls, x):
        return x * 2

    @jit
    @staticmethod
    def tripled(x):
        return x * 3

    rectified = jit(torch.relu)


@torch.no_grad()
def test_methods_bind_as_plain_ones_do():
    first, second = Model(), Model()
    torch.testing.assert_close(first.scaled(X), first.linear(X) * 2)
    torch.testing.assert_close(Model.scaled(second, X, scale=3.0), second.linear(X) * 3)
    assert len(Model.scaled._runners) == 1
    for owner in (first, Model):
        torch.testing.assert_close([owner.doubled(X), owner.tripled(X), owner.rectified(X)], [X * 2, X * 3, X.relu()])
    assert "self.linear.weight" in str(first.scaled.lower(X).program)
    assert first.scaled == first.scaled != second.scaled
    torch.testing.assert_close(pickle.loads(pickle.dumps(first.scaled))(X), first.scaled(X))


def test_names_docstrings_and_signatures_are_kept():
    for compiled, parameters in ((Model.scaled, ["self", "x", "scale"]), (Model().scaled, ["x", "scale"])):
        names = compiled.__name__, compiled.__qualname__, compiled.__module__, compiled.__doc__
        assert names == ("scaled", "Model.scaled", __name__, "Skips the norm.")
        assert list(inspect.signature(compiled).parameters) == parameters
        assert typing.get_type_hints(compiled) == {"x": torch.Tensor, "scale": float, "return": torch.Tensor}
    assert pickle.loads(pickle.dumps(Model.scaled)) is copy.deepcopy(Model.scaled) is Model.scaled


@torch.no_grad()
def test_a_compiled_module_is_that_module():
    model = Model()
    eager, compiled = copy.deepcopy(model), jit(model, static_argnames="power")
    assert isinstance(compiled, Model) and compiled.__doc__ == Model.__doc__
    seen = []
    for module in (model, eager):
        module.register_forward_hook(lambda _, args, output: output + len(args))
    for training in (True, False):
        compiled.train(training), eager.train(training)
        torch.testing.assert_close([compiled(X, 2), compiled(X, power=3)], [eager(X, 2), eager(X, power=3)])
        seen.append(model.training)
    assert seen == [True, False]
    assert_same(state_of(model), state_of(eager), tolerance=1e-6)
    assert list(nn.Sequential(compiled).state_dict()) == list(nn.Sequential(eager).state_dict())
    assert [value.name for value in compiled.lower(X).program.inputs[:2]] == ["x", "linear.weight"]
    assert sw.verify(compiled, X)
    outer = jit(lambda model, x: model(x) * 2)
    for _ in range(2):
        torch.testing.assert_close(outer(nn.Sequential(compiled), X), eager(X) * 2)
        compiled.linear.weight.neg_(), eager.linear.weight.neg_()


@torch.no_grad()
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_computes_with_its_own_weights(duplicate):
    model = Model().eval()
    model.fast = jit(model.forward)
    copied = duplicate(jit(model))
    copied.linear.weight.mul_(2)
    expected = Model.forward(copied, X)
    assert not torch.allclose(expected, model(X))
    torch.testing.assert_close([copied(X), copied.fast(X)], [expected] * 2)


def test_lowering_needs_only_shapes_and_dtypes():
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(1 << 20, 1 << 20), nn.GELU()), torch.empty(1 << 20, 1 << 20)
    lowered = sw.jit(model).lower(x)
    assert lowered.program.outputs[0].shape == x.shape
    assert len(lowered.kernels) == 1
    with pytest.raises(sw.Error, match="meta device"):
        jit(model)(x)
