"""Generates Python around a step: where a value lives, how it is reached, where it is used and when it changes.

A program is source text that defines `main(wrap)`, which returns all that a user could observe. Run
`python -m tests.capture.guards.programs SEED` to see one.
"""

import contextlib
import io
import logging
import os
import random
import sys
import types
from typing import NamedTuple
from unittest import mock

import torch

import shardwright as sw

PRELUDE = """
import argparse, collections, contextlib, contextvars, copy, dataclasses, enum, functools, io, logging, operator, os
import sys, threading, types, weakref
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

def apply(function, *args, **kwargs):
    return function(*args, **kwargs)

def same(value):
    return value

def unit():
    return 1

def filled(holder, **attributes):
    for name, value in attributes.items():
        setattr(holder, name, value)
    return holder

def kept(thing, everything=[]):
    everything.append(thing)
    return thing

def variable(value):
    made = contextvars.ContextVar("made")
    made.set(value)
    return made

def cell(value):
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    return filled(get, put=put)

def memoized(value):
    box = types.SimpleNamespace(v=value)
    return functools.cache(lambda: box)

def by_default(value):
    return lambda v=value: v

def by_keyword(value):
    return lambda *, v=value: v

class Plain:
    def get(self):
        return self.v

class Slotted:
    __slots__ = ("v", "other")

class Lazy:
    def __init__(self, value):
        self.table = {"v": value}
    def __getattr__(self, name):
        if name == "v":
            return self.table[name]
        raise AttributeError(name)

class Watched:
    def __getattribute__(self, name):
        return super().__getattribute__("hidden" if name == "v" else name)

class Guarded:
    @property
    def v(self):
        return self._v

class Field:
    def __get__(self, instance, owner):
        return instance.stored

class Described:
    v = Field()

class Indexed:
    def __getitem__(self, key):
        return self.items[key]

class Called:
    def __call__(self):
        return self.v

class Entered:
    def __enter__(self):
        return self.v
    def __exit__(self, *_):
        pass

class Child(Plain):
    def get(self):
        return super().get()

def static(value):
    # staticmethod asks for attributes, of which Attributes raises KeyError.
    return value if isinstance(value, Attributes) else staticmethod(value)

class Attributes(dict):
    __getattr__ = dict.__getitem__

@dataclasses.dataclass
class Record:
    v: object
    other: int = 0

Pair = collections.namedtuple("Pair", "v other")

def entered(manager):
    with manager as value:
        return value

def matched(subject):
    match subject:
        case {"v": value} | Record(v=value):
            return value

def unpacked(items):
    first, *_ = items
    return first

def last(items):
    for item in items:
        pass
    return item

def looped(table):
    for _, (first, _) in table.items():
        return first

def yielded(value):
    yield value

def surely(function):
    try:
        raise KeyError
    except KeyError:
        return function()
"""

ATTRIBUTE = [
    *("{}.v", "getattr({}, 'v')", "getattr({}, 'V'.lower())", "getattr({}, 'v', None)", "operator.attrgetter('v')({})"),
    *(
        "functools.reduce(getattr, ['v'], {})",
        "next(map(operator.attrgetter('v'), [{}]))",
        "[each.v for each in [{}]][0]",
    ),
]
OWN = [*ATTRIBUTE, "vars({})['v']", "{}.__dict__['v']", "copy.copy({}).v", "object.__getattribute__({}, 'v')"]
KEY = [
    *("{}['v']", "{}.get('v')", "{}['V'.lower()]", "dict({})['v']", "{{**{}}}['v']", "next(iter({}.values()))"),
    *("operator.itemgetter('v')({})", "(lambda v, **_: v)(**{})", "[x for k, x in {}.items() if k == 'v'][0]"),
    "matched({})",
]
INDEX = [
    "{}[0]",
    "{}[-2]",
    "unpacked({})",
    "next(iter({}))",
    "list({})[0]",
    "(lambda a, b: a)(*{})",
    "last(reversed({}))",
    "[a for a, _ in [{}]][0]",
    "[a for _, (a, _) in enumerate([{}])][0]",
    "looped(dict(k={}))",
]


class Holder(NamedTuple):
    make: str
    reads: list[str]
    write: str | None
    """With the holder, and then the new value."""


SET = "{}.v = {}"
HOLDERS = [
    Holder("filled(Plain(), v={})", [*OWN, "{}.get()", "Plain.get({})", "operator.methodcaller('get')({})"], SET),
    Holder("filled(Child(), v={})", ["{}.get()"], SET),
    Holder("argparse.Namespace(v={})", OWN, SET),
    Holder("types.SimpleNamespace(v={})", OWN, SET),
    Holder("filled(Slotted(), v={})", [*ATTRIBUTE, "copy.copy({}).v"], SET),
    Holder("Record({})", [*OWN, "dataclasses.replace({}, other=1).v", "matched({})"], SET),
    Holder("Pair({}, 0)", [*ATTRIBUTE, *INDEX, "{}._asdict()['v']"], None),
    Holder("type('Local', (), dict(v=static({})))", ATTRIBUTE, "{}.v = static({})"),
    Holder(
        "type('Derived', (type('Base', (), dict(v=[{}])),), {{}})()",
        ["{}.v[0]", "type({}).v[0]", "{}.__class__.v[0]"],
        "type({}).__base__.v = [{}]",
    ),
    Holder("type('Local', (), dict(v=[{}]))()", ["{}.v[0]"], "{}.v = [{}]"),
    Holder("filled(types.ModuleType('settings'), v={})", [*ATTRIBUTE, "vars({})['v']"], SET),
    Holder("filled(lambda: None, v={})", [*ATTRIBUTE, "{}.__dict__['v']"], SET),
    Holder("filled(threading.local(), v={})", ATTRIBUTE, SET),
    Holder("filled(nn.Identity(), v={})", ATTRIBUTE, SET),
    Holder("filled(torch.ones(1), v={})", ATTRIBUTE, SET),
    Holder("filled(nn.Parameter(torch.ones(1)), v={})", ATTRIBUTE, SET),
    Holder("Lazy({})", ATTRIBUTE, "{}.table['v'] = {}"),
    Holder("filled(Watched(), hidden={})", ATTRIBUTE, "{}.hidden = {}"),
    Holder("filled(Guarded(), _v={})", ATTRIBUTE, "{}._v = {}"),
    Holder("filled(Described(), stored={})", ATTRIBUTE, "{}.stored = {}"),
    Holder("filled(Indexed(), items=[{}])", ["{}[0]", "operator.getitem({}, 0)"], "{}.items[0] = {}"),
    Holder("filled(Called(), v={})", ["{}()", "apply({})", "operator.call({})"], SET),
    Holder("filled(Entered(), v={})", ["entered({})"], SET),
    Holder("filled(Plain(), v={}).get", ["{}()", "{}.__self__.v"], "{}.__self__.v = {}"),
    Holder("dict(v={}, other=0)", KEY, "{}['v'] = {}"),
    Holder("dict(v={}).get", ["{}('v')"], "{}.__self__['v'] = {}"),
    Holder("collections.OrderedDict(v={}, other=0)", KEY, "{}['v'] = {}"),
    Holder("collections.defaultdict(int, v={})", KEY, "{}['v'] = {}"),
    Holder("collections.UserDict(v={})", KEY, "{}['v'] = {}"),
    Holder("collections.ChainMap({{}}, dict(v={}))", KEY, "{}['v'] = {}"),
    Holder(
        "filled(Plain(), v=(table := dict(v={})), view=types.MappingProxyType(table))",
        ["{}.view['v']", "{}.view.get('v')"],
        "{}.v['v'] = {}",
    ),
    Holder("Attributes(v={})", [*KEY, "{}.v"], "{}['v'] = {}"),
    Holder("{{(1, 2): {}}}", ["{}[1, 2]", "{}.get((1, 2))"], "{}[1, 2] = {}"),
    Holder("[{}, 0]", INDEX, "{}[0] = {}"),
    Holder("({}, 0)", INDEX, None),
    Holder("collections.deque([{}, 0])", INDEX, "{}[0] = {}"),
    Holder("{{filled(Plain(), v={})}}", ["next(iter({})).v", "last({}).v"], "next(iter({})).v = {}"),
    Holder("cell({})", ["{}()", "apply({})", "{}.__closure__[0].cell_contents"], "{}.put({})"),
    Holder("by_default({})", ["{}()", "{}.__defaults__[0]"], "{}.__defaults__ = ({},)"),
    Holder("by_keyword({})", ["{}()"], "{}.__kwdefaults__['v'] = {}"),
    Holder("functools.partial(same, value={})", ["{}()", "{}.keywords['value']"], "{}.keywords['value'] = {}"),
    Holder("functools.partial(same, {})", ["{}()", "{}.args[0]"], None),
    Holder("variable({})", ["{}.get()"], "{}.set({})"),
    Holder("weakref.ref(kept(filled(Plain(), v={})))", ["{}().v"], "{}().v = {}"),
    Holder("weakref.proxy(kept(filled(Plain(), v={})))", ["{}.v", "{}.get()"], SET),
    Holder("enum.Enum('Choice', dict(A=[{}])).A", ["{}.value[0]"], "{}.value[0] = {}"),
    Holder("np.array([filled(Plain(), v={})])", ["{}[0].v", "{}.item().v"], None),
    Holder("memoized({})", ["{}().v"], "{}().v = {}"),
]
ROUTES = [
    *("{}", "{}", "{}", "same({})", "apply(same, value={})", "(lambda: {})()", "[{} for _ in range(2)][1]"),
    *("next(yielded({}))", "({} if x is not None else None)", "(None or {})", "[0, {}][1]", "dict(k={})['k']"),
    *("surely(lambda: {})", "next(map(same, [{}]))", "Record({}).v", "max([{}], key=lambda _: 0)", "[{}].pop()"),
]


class Value(NamedTuple):
    versions: list[str]
    use: str
    """Gives a tensor from `x` and the value."""
    edit: str | None = None
    """Changes the value in place."""


VALUES = [
    Value(["2.0", "3.0", "-0.5"], "x * {}"),
    Value(["2", "3", "2.5"], "x * {}"),
    Value(["1", "2", "0"], "x.roll({}, 1)"),
    Value(["True", "False", "None"], "(x.sin() if {} else x.cos())"),
    Value(["None", "0", "None"], "(x.sin() if {} is None else x.cos())"),
    Value(["'sin'", "'cos'", "'tanh'"], "getattr(x, {})()"),
    Value(["'2'", "'3'", "'-1'"], "x * float('%s' % ({},))"),
    Value(["torch.sin", "F.relu", "(lambda y: y * 3)"], "{}(x)"),
    Value(["nn.Tanh()", "nn.LeakyReLU(0.5)", "nn.LeakyReLU(0.25)"], "{}(x)"),
    Value(["torch.tensor(2.0)", "torch.tensor(3.0)", "torch.arange(3.0)"], "x * {}", "{}.add_(1)"),
    Value(["np.ones(3, 'f')", "np.arange(3, dtype='f')", "np.ones(1, 'f')"], "x * torch.tensor({})", "{}[0] += 1"),
    Value(["[1.0]", "[2.0, 3.0]", "[]"], "x * sum({})", "{}.append(4.0)"),
    Value(["['a']", "['a', 'b']", "[]"], "x * len({})", "{}.append('c')"),
    Value(["{'a'}", "{'b'}", "set()"], "x * ('b' in {})", "{}.symmetric_difference_update('b')"),
    Value(["dict(a=1)", "dict(b=2)", "{}"], "x * {}.get('b', 5)", "{}.update(b=7)"),
    Value(["Plain()", "filled(Plain(), on=1)", "Child()"], "x * hasattr({}, 'on')", "{}.on = 1"),
    Value(["Plain()", "Child()", "3"], "x * isinstance({}, Child)"),
    Value(["torch.float64", "torch.float16", "torch.float32"], "(x / 3).to({}).float()"),
]


class Home(NamedTuple):
    """Where the outermost holder lives."""

    read: str
    write: str
    passed: str = "None"


HOMES = [
    Home("ROOT", "globals()['ROOT'] = {}"),
    Home("globals()['ROOT']", "globals()['ROOT'] = {}"),
    Home("eval('ROOT')", "globals()['ROOT'] = {}"),
    Home("sys.modules[__name__].ROOT", "globals()['ROOT'] = {}"),
    Home("imported()", "globals()['ROOT'] = {}"),
    Home("root", "root = {}"),
    Home("argument", "root = {}", "root"),
    Home("argument['root']", "root = {}", "dict(root=root, file=f'{call}.png')"),
    Home("model.extra", "model.extra = [{}]"),
    Home("model.weight.extra", "model.weight.extra = [{}]"),
    Home("type(model).extra", "type(model).extra = [{}]"),
    Home("optimizer.param_groups[0]['extra']", "optimizer.param_groups[0]['extra'] = [{}]"),
    Home("optimizer.extra", "optimizer.extra = [{}]"),
]

SITES = {
    "step": "y = work(x)",
    "checkpoint": "y = checkpoint(work, x * model.weight, use_reentrant=False)",
    "hook": "y = x",
    "gradient hook": "y = x * model.weight; y.register_hook(work)",
    "custom backward": "y = Custom.apply(x * model.weight, work)",
}
OUTSIDE = [
    ("x * float(os.environ['GENERATED'])", "os.environ['GENERATED'] = '{}'"),
    ("x * float(os.getenv('GENERATED', 1))", "os.environ['GENERATED'] = '{}'"),
    ("F.softsign(x)", "patch(F, 'softsign', lambda y: y * {})"),
    ("nn.Softsign()(x)", "patch(F, 'softsign', lambda y: y * {})"),
    ("nn.Softsign()(x)", "patch(nn.Softsign, 'forward', lambda self, y: y * {})"),
    ("x * np.cbrt(8).item()", "patch(np, 'cbrt', lambda _: np.float64({}))"),
    ("x.asinh()", "patch(torch.Tensor, 'asinh', lambda y: y * {})"),
    ("x * unit()", "unit.__code__ = (lambda: {}).__code__"),
]
EFFECTS = {
    "": False,
    "print('step', x.shape[0])": False,
    "print('rate', optimizer.param_groups[0]['lr'], file=log)": False,
    "log.write('line')": False,
    "sys.stdout.write('out')": False,
    "logging.getLogger('generated').warning('%s rows', len(x))": False,
    "notes.total = notes.total + y.sum().detach()": False,
    "notes.latest = y.detach()": False,
    "notes.seen.add('called')": False,
    "notes.flag = not notes.flag": True,
    "notes.count += 1": True,
    "type(model).count = getattr(model, 'count', 0) + 1": True,
    "notes.history.append(y.detach())": True,
    "model.weight.count = getattr(model.weight, 'count', 0) + 1": True,
    "notes.array[0] += 1": True,
    "next(notes.numbers)": True,
}
"""And whether it may be refused."""
CARRIED = [
    "",
    "model.weight.register_hook(lambda gradient: gradient * 2)",
    "model.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.add_(1) is None or None)",
    "kept(torch.autograd.graph.get_gradient_edge(model.weight).node).register_prehook(lambda g: (g[0] / 2,))",
    "model.weight.__class__ = Doubling",
    "model.weight.requires_grad_(not model.weight.requires_grad)",
    "model.register_forward_pre_hook(lambda module, args: (args[0] + 1,))",
    "optimizer.param_groups[0]['lr'] *= 2",
    "x = x.T.contiguous().T",
    "x = x.as_subclass(Shifted)",
    "around = lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: (t * 4).round(), lambda t: t / 4)",
    "around = Halving",
    "around = Negating",
    "around = lambda: torch.autocast('cpu')",
]
RESULTS = ["y.detach()", "x[1:]", "x.T", "model.weight.detach()", "model.offset", "(z := y.detach() * 2, z[0])"]
RESULTS += ["torch.tensor(y.stride())", "type(x).__name__ + type(model.weight).__name__"]

TEMPLATE = """
def copied(thing):
    if isinstance(thing, torch.Tensor):
        return type(thing).__name__, thing.as_subclass(torch.Tensor).clone()
    return [*map(copied, thing)] if isinstance(thing, list | tuple) else thing

def imported():
    import {module}
    return {module}.ROOT

class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, work):
        ctx.work = work
        return y.clone()
    @staticmethod
    def backward(ctx, gradient):
        return ctx.work(gradient), None

class Doubling(nn.Parameter):
    factor = 2

class Shifted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result + 1 if function is torch.Tensor.square else result

class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {{}}))
        return result / 2 if function is torch.Tensor.square else result

class Negating(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {{}}))
        return -result if op is torch.ops.aten.mean.default else result

def main(wrap, patch):
    class Model(nn.Module):
        def forward(self, y):
            return y * self.weight * getattr(self.weight, "factor", 1) + self.offset

    model, log, around = Model(), io.StringIO(), contextlib.nullcontext
    model.weight = nn.Parameter(torch.tensor([0.5, -0.3, 0.8]))
    model.register_buffer("offset", torch.tensor([0.1, 0.2, -0.1]))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    notes = filled(Plain(), total=torch.zeros(()), latest=None, seen=set(), flag=False, count=0, history=[])
    notes.array, notes.numbers = np.zeros(1), iter(range(99))
    x, root = torch.arange(6.0).view(2, 3).sin(), None
    os.environ["GENERATED"] = "1"
    {store}

    if {site!r} == "hook":
        model.register_forward_hook(lambda module, args, x: {use})

    def step(model, optimizer, x, argument):
        work = lambda x: {use}
        {statement}
        y = model(y) + {outside}
        {training}
        {effect}
        return {result}

    compiled, seen = wrap(step), []
    for call in range({calls}):
{changes}
        with around(), torch.set_grad_enabled({trains}):
            result = compiled(model, optimizer, given := x.clone(), {passed})
        seen.append(copied([result, given, model.weight.data, model.offset]))
        if isinstance(first := result[0] if isinstance(result, tuple) else result, torch.Tensor):
            first.mul_(2)
        seen.append(copied([result, given, model.weight.data, model.offset]))
    counts = [getattr(thing, "count", 0) for thing in (model, model.weight, notes)]
    return seen, log.getvalue(), counts, {{**vars(notes), "numbers": next(notes.numbers)}}
"""
TRAINING = "y.requires_grad and y.square().mean().backward(); optimizer.step(); optimizer.zero_grad()"
CALLS = 4


class Program(NamedTuple):
    source: str
    may_be_refused: bool


def generate(seed):
    pick = random.Random(seed)
    value, home, site = pick.choice(VALUES), pick.choice(HOMES), pick.choice([*SITES, "step", "step"])
    if "argument" in home.read and site == "hook":
        site = "step"
    holders = pick.choices(HOLDERS, k=pick.choice([0, 1, 1, 2, 2, 3]))
    root = home.read + "[0]" * home.write.endswith("[{}]")

    def built(level, version):
        text = value.versions[version]
        for holder in reversed(holders[level:]):
            text = holder.make.format(text)
        return text

    read, plain = pick.choice(ROUTES).format(root), ["root" if "argument" in root else root]
    for holder in holders:
        read = pick.choice(ROUTES).format(pick.choice(holder.reads).format(read))
        plain.append(holder.reads[0].format(plain[-1]))

    def change(version):
        level = pick.randrange(len(holders) + 2)
        if level > len(holders) and value.edit:
            return value.edit.format(plain[-1])
        if 0 < level <= len(holders) and holders[level - 1].write:
            return holders[level - 1].write.format(plain[level - 1], built(level, version))
        return home.write.format(built(0, version))

    outside, patch = pick.choice(OUTSIDE) if pick.random() < 0.2 else ("0", "pass")
    effect = pick.choice(list(EFFECTS)) if pick.random() < 0.25 else ""
    carried = pick.choice(CARRIED) if pick.random() < 0.3 else ""
    trains = site in ("checkpoint", "gradient hook", "custom backward") or bool(carried)
    if "requires_grad_" in carried and site == "gradient hook":
        carried = ""
    changes = {pick.randrange(CALLS): [carried or "pass", patch.format(pick.randint(3, 9))]}
    changes.setdefault(pick.randrange(2, CALLS), []).append(change(1))
    if pick.random() < 0.25:
        changes.setdefault(pick.randrange(1, CALLS), []).append(change(pick.choice([0, 2])))
    delay = pick.choice([0, 2])  # Only after some calls are the walk's cache and the shortcut in use.
    source = TEMPLATE.format(
        module=f"generated_{seed}",
        store=home.write.format(built(0, 0)),
        site=site,
        use=value.use.format(read),
        statement=SITES[site],
        outside=outside,
        training=TRAINING if trains else "pass",
        effect=effect or "pass",
        result=pick.choice(RESULTS) if pick.random() < 0.3 else "y.detach()",
        calls=CALLS + delay + 1,
        trains=trains,
        changes="\n".join(
            f"        if call == {call + delay * bool(call)}: {'; '.join(lines)}" for call, lines in changes.items()
        ),
        passed=home.passed,
    )
    return Program(source, EFFECTS[effect])


_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def run(seed, source, wrap):
    """In a module of its own. Also gives what the program printed and logged."""
    module = sys.modules[f"generated_{seed}"] = types.ModuleType(f"generated_{seed}")
    printed, logger = io.StringIO(), logging.getLogger("generated")
    with contextlib.ExitStack() as stack:
        stack.callback(sys.modules.pop, module.__name__)
        stack.enter_context(contextlib.redirect_stdout(printed))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.multiple(logger, handlers=[logging.StreamHandler(printed)], propagate=False))
        exec(_PRELUDE, vars(module))
        exec(compile(source, f"<generated {seed}>", "exec"), vars(module))
        return module.main(wrap, lambda *args: stack.enter_context(mock.patch.object(*args))), printed.getvalue()


def differences(actual, expected, path="result"):
    if isinstance(expected, torch.Tensor) and type(actual).__name__ == type(expected).__name__:
        actual, expected = (x.as_subclass(torch.Tensor) for x in (actual, expected))
        alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        return (
            [] if alike and torch.allclose(actual, expected, 1e-3, 1e-4, True) else [f"{path}: {actual} != {expected}"]
        )
    if isinstance(expected, list | tuple | dict) and type(actual) is type(expected) and len(actual) == len(expected):
        keys = expected if isinstance(expected, dict) else range(len(expected))
        return [line for key in keys for line in differences(actual[key], expected[key], f"{path}[{key!r}]")]
    return [] if repr(actual) == repr(expected) else [f"{path}: {actual!r} != {expected!r}"]


def verdict(seed):
    """ "same", "refused" if it is the same only with graph breaks, or else what is wrong."""
    source, may_be_refused = generate(seed)
    expected = run(seed, source, lambda function: function)
    try:
        actual = run(seed, source, sw.jit(backend="reference", fullgraph=True))
    except sw.Error as error:
        if not may_be_refused:
            return f"refused without cause: {error}"
        return "\n".join(differences(run(seed, source, sw.jit(backend="reference")), expected)[:3]) or "refused"
    return "\n".join(differences(actual, expected)[:3]) or "same"


if __name__ == "__main__":
    print(generate(int(sys.argv[1])).source, verdict(int(sys.argv[1])))
