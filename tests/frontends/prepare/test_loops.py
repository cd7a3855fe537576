"""A plain loop with `sw.prepare` in it logs, and leaves, what it does without."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.frontends.prepare.rig import adamw, check, unprepared
from tests.integration.loops.rig import batch, network
from tests.oracle import our_generator
from tests.sampling import sample


def plain(prepare):
    model = network()
    optimizer = adamw(model)
    assert prepare(model, optimizer) == (model, optimizer)
    scheduler, log = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
    for number in range(4):
        x, labels = batch(number)
        logits = model(x)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1) * (1 + number / 10)
        loss.backward()
        x.zero_()  # As a loader may, which reuses its buffer.
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        log += [loss.item(), float(norm), (logits.argmax(-1) == labels).sum().item(), logits.tolist()]
    return log, (model, optimizer)


def reading_at_every_point(prepare):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler, log, total = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), [], torch.zeros(())
    prepare(model, optimizer)
    for number in range(3):
        optimizer.zero_grad(set_to_none=False)
        x, labels = batch(number)
        loss = F.cross_entropy(model(x), labels)
        assert math.isfinite(loss.item())
        total += loss.detach()
        loss.backward()
        log.append(model[0].weight.grad.abs().max().item())
        optimizer.step()
        scheduler.step()
        log += [float(f"{loss:.4f}"), model[2].bias.detach().numpy().copy(), total.item()]
    return log, (model, optimizer)


def accumulating(prepare):
    model = network()
    model, optimizer = prepare(model, adamw(model))
    losses = []
    for number in range(8):
        x, labels = batch(number)
        loss = F.cross_entropy(model(x), labels) / 3
        loss.backward()
        losses.append(loss.detach())
        if number % 3 == 2:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            optimizer.step()
            model.zero_grad()
    return [torch.stack(losses)], (model, optimizer)


def normalized():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 20, bias=False), nn.BatchNorm1d(20), nn.Tanh(), nn.Linear(20, 5)).double()


def two_views_and_evaluation(prepare):
    model, temperature = normalized(), nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
    prepare(model, optimizer)
    log = []
    for number in range(3):
        first, second = (F.normalize(model(batch(2 * number + view)[0])) for view in range(2))
        loss = F.cross_entropy(first @ second.T / temperature, torch.arange(7)) + 0.1 * model[3].weight.square().sum()
        log += [loss.item()] if number == 1 else []
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.inference_mode() if number else torch.no_grad():
            log += [model.eval()(batch(9)[0]).softmax(-1).numpy(), temperature.exp().item()]
        model.train()
    return log, (model, optimizer)


def adversarial(prepare):
    torch.manual_seed(0)
    generator, critic = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 6)).double(), network(seed=1)
    generator, critic, making, judging = prepare(generator, critic, adamw(generator), adamw(critic))
    log = []
    for number in range(2):
        fake = generator(batch(number)[0])
        judged = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(batch(5 + number)[0])).mean()
        judging.zero_grad()
        judged.backward()
        judging.step()
        made = F.softplus(-critic(fake)).mean()
        making.zero_grad()
        made.backward()
        making.step()
        log += [judged.item(), made.item()]
    return log, (generator, making), (critic, judging)


def scaled(prepare):
    model = network(torch.float32)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, fused=True))
    scaler, log = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2), []
    for number in range(4):
        x, labels = batch(number, dtype=torch.float32)
        loss = F.cross_entropy(model(x), labels) * (math.inf if number == 1 else 1.0)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log += [scaler.get_scale(), loss.item() if number != 1 else 0]
    assert log[::2] == [4, 2, 2, 4]
    return log, (model, optimizer)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


def hooked(prepare):
    model, log, seen = network(), [], {}
    model, optimizer = prepare(model, adamw(model))
    model[1].register_forward_hook(lambda module, args, output: seen.update(hidden=output))
    model[0].weight.register_hook(lambda gradient: gradient * len(log))
    model[2].bias.register_post_accumulate_grad_hook(lambda bias: log.append(bias.grad.clone()))
    model.register_forward_hook(lambda module, args, output: log.append(output.detach().std()))
    for number in range(3):
        x = batch(number)[0].requires_grad_()
        output = model(x)
        output.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        (Reversed.apply(output).sum() + seen["hidden"].abs().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        log += [x.grad, seen["hidden"]]
    return log, (model, optimizer)


def with_views_and_selections(prepare):
    model = network()
    model, optimizer = prepare(model, adamw(model))
    log = []
    for number in range(2):
        x, labels = batch(number)
        logits = model(x)
        corner = logits[:2, 1:3]
        logits[:, 1] -= 3
        corner.mul_(2)
        first, second = logits.split([2, 3], dim=1)
        loss = F.cross_entropy(logits[labels > 1], labels[labels > 1]) + first.T.reshape(-1)[3] + second.sum() / 9
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log += [corner, loss, logits.detach().topk(2).indices.t_().unsqueeze_(0)]
    return log, (model, optimizer)


def writing_to_the_parameters(prepare):
    model = network()
    average, snapshots = copy.deepcopy(model).requires_grad_(False), []
    model, average = prepare(model, average)
    for number in range(3):
        x, labels = batch(number)
        F.cross_entropy(model(x) + average(x), labels).backward()
        with torch.no_grad():
            for parameter, mean in zip(model.parameters(), average.parameters(), strict=True):
                parameter -= 0.1 * parameter.grad
                parameter.data.clamp_(-0.3, 0.3)
                mean.lerp_(parameter, 0.1)
            model[0].weight[:2] = 0.25
        model.to("cpu").zero_grad()
        snapshots.append((model.state_dict()["2.weight"], model[2].weight.detach().clone()))
    return [x for pair in snapshots for x in pair], (model,), (average,)


def saving_as_pytorch_does(prepare):
    model = network()
    model, optimizer = prepare(model, adamw(model))
    file, log = io.BytesIO(), []
    for number in range(3):
        x, labels = batch(number)

        def closure(x=x, labels=labels):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), labels)).backward()
            return loss

        log.append(optimizer.step(closure).item())
        if number == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
            twin = copy.deepcopy(model)
        if number == 1:
            weights, moments = torch.load(io.BytesIO(file.getvalue()))
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
    assert type(twin[0].weight) is nn.Parameter
    return [*log, twin(x)], (model, optimizer)


def with_dropout(prepare):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 20), nn.Dropout(0.4), nn.Tanh(), nn.Linear(20, 5)).double()
    model, optimizer = prepare(model, adamw(model))
    log = []
    for number in range(3):
        x, labels = batch(number)
        with our_generator() if prepare is unprepared else torch.enable_grad():
            loss = F.cross_entropy(model(x), labels)
        log += [loss.item()] if number == 1 else []
        model.eval()
        loss.backward()
        model.train()
        optimizer.step()
        optimizer.zero_grad()
        log += [loss.item(), torch.rand(())]
    return log, (model, optimizer)


class Guarded(nn.Module):
    """It branches on finiteness, replaces a buffer, leaves a layer unused and returns one of its parameters."""

    def __init__(self):
        super().__init__()
        self.layers, self.unused = network(), nn.Linear(2, 2).double()
        self.register_buffer("mean", torch.zeros(6, dtype=torch.float64))

    def forward(self, x, *, scale=1.0):
        if not x.isfinite().all():
            x = x.nan_to_num(0.5)
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return {"logits": self.layers(x - self.mean) * scale, "bias": self.layers[2].bias[1:]}


def with_an_odd_model(prepare):
    model = Guarded()
    model, optimizer = prepare(model, adamw(model))
    log = []
    for number in range(3):
        x, labels = batch(number)
        x[0, 0] = math.nan if number == 1 else 1.0
        outputs = model(x, scale=1.0 + number)
        (F.cross_entropy(outputs["logits"], labels) + outputs["bias"].sum()).backward()
        assert model.unused.weight.grad is None
        optimizer.step()
        optimizer.zero_grad()
        log.append(outputs["bias"].tolist())
    return log, (model, optimizer)


def gathering_midway(prepare):
    model = network()
    model, optimizer = prepare(model, adamw(model))
    log = []
    for number in range(4):
        x, labels = batch(number)
        loss = F.cross_entropy(model(x), labels)
        first = torch.autograd.grad(loss, model[2].weight, retain_graph=True)[0]
        loss.backward()
        if number == 1:
            sw.gather(model, optimizer)
            assert type(model[0].weight) is nn.Parameter and type(model[0].weight.grad) is torch.Tensor
            model[0].weight.grad.mul_(2)
        optimizer.step()
        optimizer.zero_grad()
        log.append(first)
    return log, (model, optimizer)


def with_a_later_optimizer(prepare):
    model = prepare(network())
    optimizer, log = adamw(model), []
    for number in range(4):
        x, labels = batch(number)
        (loss := F.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        log.append(loss.item())
    return log, (model,)


def with_a_second_head(prepare):
    """The model's layers are called one by one, and another layer is not prepared at all."""
    model, head = network(), nn.Linear(20, 1).double()
    model, optimizer = prepare(model, adamw(model))
    own, log = torch.optim.SGD(head.parameters(), 0.1), []
    for number in range(3):
        x, labels = batch(number)
        (loss := F.cross_entropy(model(x), labels) + head(model[0](x)).square().mean()).backward()
        for each in optimizer, own:
            each.step()
            each.zero_grad()
        log += [loss.item(), head.weight.detach().clone()]
    return log, (model, optimizer)


def convolutional_with_an_average(prepare):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 5)
    model = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True))
    average, log = torch.optim.swa_utils.AveragedModel(model), []
    for number in range(3):
        images = torch.randn(7, 2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
        policy = torch.distributions.Categorical(logits=model(images))
        (loss := -policy.log_prob(batch(number)[1]).mean() - 0.1 * policy.entropy().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
        log += [loss, average(images)]
    return log, (model, optimizer)


LOOPS = [
    plain,
    reading_at_every_point,
    accumulating,
    two_views_and_evaluation,
    adversarial,
    scaled,
    hooked,
    with_views_and_selections,
    writing_to_the_parameters,
    saving_as_pytorch_does,
    with_dropout,
    with_an_odd_model,
    gathering_midway,
    with_a_later_optimizer,
    with_a_second_head,
    convolutional_with_an_average,
]


@pytest.mark.parametrize(
    "loop",
    sample(
        LOOPS, [plain, accumulating, two_views_and_evaluation, scaled, hooked, writing_to_the_parameters, with_dropout]
    ),
)
def test_in_one_process(loop):
    check(loop, tolerance=1e-5 if loop is scaled else 1e-9)


@pytest.mark.parametrize("loop", sample(LOOPS, []))
def test_on_unequal_ranks(ranks, loop):
    check(loop, ranks, tolerance=1e-5 if loop is scaled else 1e-9)
