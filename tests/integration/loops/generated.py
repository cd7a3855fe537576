"""Makes up a loop around split state from a seed, and runs it beside eager PyTorch, one action at a time.

Whatever is done outside a step either gives eager's result or raises the error that names `sw.gather`, and after
`sw.gather` it gives eager's result.
"""

import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright.runtime.state.aliases import alias_of_sharded
from shardwright.runtime.state.distribute import full_tensor
from shardwright.runtime.state.tensor import ShardedTensor
from tests.integration.loops.rig import UNEQUAL, batch, is_split, loss_of, train_step
from tests.oracle import assert_same, state_of

VIEWS = [
    lambda x: x.detach(),
    lambda x: x.data,
    lambda x: x.detach().reshape(-1),
    lambda x: x.detach()[1:] if x.dim() else x.detach(),
    lambda x: x.data[..., ::2] if x.dim() else x.data,
    lambda x: x.detach().t()[-1] if x.dim() and len(x.t()) else x.detach()[None][0],
    lambda x: nn.Parameter(x.detach(), requires_grad=False),
]
READS = [
    lambda x: x.detach().clone(),
    lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    lambda x: torch.zeros(x.shape, dtype=x.dtype).copy_(x).detach(),
    lambda x: torch.as_tensor(x, dtype=torch.complex128).detach(),
    lambda x: torch.from_numpy(x.detach().numpy().copy()),
]
EDITS = [
    lambda x: x.mul_(0.75),
    lambda x: x.zero_(),
    lambda x: x.data.copy_(x.flip(-1) if x.dim() else x / 2),
    lambda x: torch.mul(x, 1.25, out=x.detach()),
]


def accumulate(model, x, labels):
    loss_of(model, x, labels).backward()


@torch.no_grad()
def evaluate(layer, x):
    return layer(x)


def shrink(layer):
    layer.weight.data = layer.weight.data * 0.5


FUNCTIONS = train_step, accumulate, evaluate, shrink


@functools.cache
def parallelized():
    """All loops share them, since compiling takes longer than running."""
    return [sw.parallelize(function, cluster=UNEQUAL, backend="reference", tune=0) for function in FUNCTIONS]


class Side:
    """One of the two runs. `held` has the tensors that the loop has taken from its state."""

    def __init__(self, seed, functions):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Linear(20, 5)).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.train, self.accumulate, self.evaluate, self.shrink = functions
        self.held = []

    def state(self):
        tensors = {name: x for name, x in self.model.named_buffers() if x.is_floating_point()}
        for name, parameter in self.model.named_parameters():
            slot = self.optimizer.state.get(parameter, {}).get("momentum_buffer")
            tensors |= {name: parameter, f"{name}.grad": parameter.grad, f"{name}.slot": slot}
        return {name: x for name, x in tensors.items() if x is not None}


class Loop:
    def __init__(self, seed, folder):
        self.random, self.folder, self.saved = random.Random(seed), folder, None
        self.ours, self.eager = self.sides = Side(seed, parallelized()), Side(seed, FUNCTIONS)
        self.refusals = 0

    def pick(self, held=True):
        """The same tensor on both sides."""
        ours, theirs = (side.state() for side in self.sides)
        assert ours.keys() == theirs.keys()
        if held and self.ours.held and self.random.random() < 0.6:
            position = self.random.randrange(len(self.ours.held))
            return self.ours.held[position], self.eager.held[position]
        name = self.random.choice(sorted(ours))
        return ours[name], theirs[name]

    def insist(self, action, *needed):
        try:
            return action()
        except sw.Error as error:
            assert "sw.gather" in str(error)
        self.refusals += 1
        sw.gather(*needed)
        return action()

    def hold(self, ours, theirs):
        self.ours.held += ours
        self.eager.held += theirs

    def train(self):
        data = batch(self.random.randrange(99))
        torch.testing.assert_close(*(side.train(side.model, side.optimizer, *data) for side in self.sides))
        assert is_split(self.ours.model, self.ours.optimizer)

    def accumulate(self):
        data = batch(self.random.randrange(99))
        for side in self.sides:
            side.accumulate(side.model, *data)

    def evaluate(self):
        torch.testing.assert_close(*(side.evaluate(side.model[0], batch(0)[0]) for side in self.sides))

    def replace_data(self):
        for side in self.sides:
            side.shrink(side.model[3])

    def rebalance(self):
        self.train()
        self.ours.train.rebalance()

    def zero_grad(self):
        to_none = self.random.random() < 0.5
        for side in self.sides:
            side.optimizer.zero_grad(set_to_none=to_none)

    def take_view(self):
        (ours, theirs), view = self.pick(), self.random.choice(VIEWS)
        self.hold([self.insist(lambda: view(ours), ours)], [view(theirs)])

    def take_returned_view(self):
        (ours, theirs), view = self.pick(held=False), self.random.choice(VIEWS[2:6])
        if isinstance(ours, ShardedTensor):
            values = view(full_tensor(ours))
            offset = values.storage_offset() * values.itemsize
            self.hold([alias_of_sharded(ours, values.clone(), values.shape, values.stride(), offset)], [view(theirs)])

    def take_state_dict(self):
        def floats(side):
            return [x for x in side.model.state_dict().values() if x.is_floating_point()]

        self.hold(self.insist(lambda: floats(self.ours), self.ours.model), floats(self.eager))

    def take_slots(self):
        def slots(side):
            return [x["momentum_buffer"] for _, x in sorted(side.optimizer.state_dict()["state"].items())]

        self.hold(self.insist(lambda: slots(self.ours), self.ours.optimizer), slots(self.eager))

    def flatten(self):
        """Some of the parameters, or all gradients, move into one buffer, with padding between them."""
        sw.gather(self.ours.model)
        gap, of_gradients = self.random.choice([0, 3]), self.random.random() < 0.3
        first = 0 if of_gradients else self.random.randrange(4)
        for side in self.sides:
            parameters, start = list(side.model.parameters())[first:], 0
            flat = torch.arange(sum(x.numel() + gap for x in parameters), dtype=torch.float64) / 999
            for parameter in parameters:
                part = flat[start : start + parameter.numel()].view_as(parameter)
                if of_gradients:
                    parameter.grad = part
                else:
                    parameter.data = part.copy_(parameter.detach())
                start += parameter.numel() + gap
            side.held += [flat, flat[-2:]] if first % 2 else [flat]

    def let_go(self):
        position = self.random.randrange(len(self.ours.held) + 1)
        for side in self.sides:
            del side.held[position : position + 4]

    def read(self):
        (ours, theirs), read = self.pick(), self.random.choice(READS)
        torch.testing.assert_close(self.insist(lambda: read(ours), ours), read(theirs))

    def read_all_that_can_be(self):
        for ours, theirs in zip(self.ours.held, self.eager.held, strict=True):
            try:
                values = ours.clone()
            except sw.Error as error:
                assert "sw.gather" in str(error)
            else:
                torch.testing.assert_close(values, theirs)

    @torch.no_grad()
    def edit(self):
        (ours, theirs), edit = self.pick(), self.random.choice(EDITS)
        self.insist(lambda: edit(ours), ours)
        edit(theirs)

    def edit_on_the_first_rank(self):
        ours, theirs = self.pick(held=False)
        sw.gather(ours)
        for tensor in [theirs] + [ours] * (dist.get_rank() == 0):
            tensor.detach().mul_(0.5)
        self.train()

    def write_on_another_rank(self):
        self.train()
        weight, is_writer = self.ours.model[0].weight, dist.get_rank() == self.random.randrange(1, 3)
        if is_whole := self.random.random() < 0.5:
            sw.gather(weight)
        before = weight.detach().clone() if is_whole else None
        with torch.no_grad():
            if is_writer:
                weight.fill_(7) if is_whole else weight.zero_()
        with pytest.raises(sw.Error, match="but not on rank 0"):
            self.train()
        if is_whole:
            weight.detach().copy_(before)

    def gather(self):
        model, optimizer = self.ours.model, self.ours.optimizer
        sw.gather(*self.random.choice([[model], [model, optimizer], [model[0]], [model[3].bias], self.ours.held]))

    def export(self):
        weights = sw.state_dict(self.ours.model)
        assert_same(weights, self.eager.model.state_dict() if dist.get_rank() == 0 else {})

    def save(self):
        sw.save(self.folder, model=self.ours.model, optimizer=self.ours.optimizer)
        self.saved = state_of(self.eager.model, self.eager.optimizer)

    @torch.no_grad()
    def load(self):
        """On the eager side too, a tensor that exists is filled in place."""
        if self.saved is None:
            return
        sw.load(self.folder, model=self.ours.model, optimizer=self.ours.optimizer)
        model, slots = self.eager.model, self.eager.optimizer.state

        def restored(old, name):
            new = self.saved.get(name)
            return None if new is None else new.clone() if old is None else old.copy_(new)

        for name, buffer in model.named_buffers():
            restored(buffer, name)
        for name, parameter in model.named_parameters():
            restored(parameter, name)
            parameter.grad = restored(parameter.grad, f"{name}.grad")
            slot = restored(slots.pop(parameter, {}).get("momentum_buffer"), f"{name}.momentum_buffer")
            slots.update({} if slot is None else {parameter: {"momentum_buffer": slot}})

    @torch.no_grad()
    def finish(self):
        """All is right after gathering, and a write to the state shows in whatever shares its memory."""
        sw.gather(self.ours.model, self.ours.optimizer, self.ours.held)
        for _ in range(2):
            assert_same(*(state_of(side.model, side.optimizer) for side in self.sides))
            assert_same(*(dict(enumerate(side.held)) for side in self.sides))
            for tensor in (x for side in self.sides for x in side.state().values()):
                tensor.add_(1)


WEIGHTS = {
    **dict.fromkeys(["train", "take_view", "edit", "gather"], 8),
    **dict.fromkeys(["accumulate", "read", "read_all_that_can_be", "take_returned_view", "load"], 5),
    **dict.fromkeys(["evaluate", "zero_grad", "take_state_dict", "flatten", "let_go", "save"], 3),
    **dict.fromkeys(["replace_data", "take_slots", "export", "edit_on_the_first_rank", "write_on_another_rank"], 2),
    "rebalance": 0.05,
}


def run_loop(seed, folder):
    """Returns how many actions were refused until the state was gathered."""
    loop = Loop(seed, folder)
    actions = [*loop.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=14), "train", "finish"]
    for done, action in enumerate(actions, 1):
        try:
            getattr(loop, action)()
        except BaseException as error:
            error.add_note(f"In the loop of seed {seed}, after: {', '.join(actions[:done])}")
            raise
    return loop.refusals
