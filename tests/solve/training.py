"""Problems shaped like the planner's: a transformer's forward, backward and optimizer ops on a mesh."""

import functools
import itertools
import math

import numpy as np

from shardwright.solve import Edge, Problem, Usage

SIZES = {"b": 16, "s": 1024, "d": 2048, "h": 16, "k": 128, "f": 8192}
FLOPS, BANDWIDTHS, DEVICES = 1e14, (2e11, 2.5e10, 1e10), 4
WHOLE, PARTIAL = "-", "+"


def elements(factors):
    return math.prod(SIZES[factor] for factor in factors)


def share(placement):
    return DEVICES ** -sum(entry not in (WHOLE, PARTIAL) for entry in placement)


@functools.cache
def strategies(factors, axes):
    """For each mesh axis, the op splits one factor, runs whole, or works on partial sums."""
    return list(itertools.product([WHOLE, PARTIAL, *factors], repeat=axes))


@functools.cache
def placements(factors, tensor, axes, absent):
    return tuple(
        tuple(entry if entry in (WHOLE, PARTIAL, *tensor) else absent for entry in strategy)
        for strategy in strategies(factors, axes)
    )


@functools.cache
def conversions(tensor, sources, targets):
    def seconds(source, target):
        total, size = 0.0, 4 * elements(tensor) * max(share(source), share(target))
        for before, after, bandwidth in zip(source, target, BANDWIDTHS, strict=False):
            if before != after and after == PARTIAL:
                return math.inf
            if before not in (after, WHOLE):
                total += 1e-5 + size / bandwidth * (2 if (before, after) == (PARTIAL, WHOLE) else 1)
        return total

    return np.array([[seconds(source, target) for target in targets] for source in sources])


class Graph:
    def __init__(self, axes):
        self.axes, self.layer = axes, 0
        self.costs, self.edges, self.labels, self.results, self.last_use, self.tape = [], [], [], [], [], []

    def op(self, tensor, *operands, linear=False, product=False):
        node, inputs = len(self.costs), [self.results[operand][0] for operand in operands]
        factors = "".join(sorted(set(tensor).union(*inputs)))
        work = 2 * elements(factors) / FLOPS if product else elements(factors) / 2e11
        options = strategies(factors, self.axes)
        self.costs.append(np.array([work * share(s) if linear or PARTIAL not in s else math.inf for s in options]))
        self.results.append((tensor, placements(factors, tensor, self.axes, PARTIAL)))
        self.labels.append(self.layer)
        self.last_use.append(node)
        for operand, name in zip(operands, inputs, strict=True):
            wanted = placements(factors, name, self.axes, WHOLE)
            self.edges.append(Edge(operand, node, conversions(*self.results[operand], wanted)))
            self.last_use[operand] = node
        return node

    def forward(self, tensor, *operands, **kind):
        self.tape.append((self.op(tensor, *operands, **kind), operands, kind))
        return self.tape[-1][0]


def training_problem(*, layers, axes, room, tied=True):
    """`room` places the limit between the least memory (0) and that of running everything whole (1)."""
    graph, weights = Graph(axes), []

    def weigh(tensor, operand, shape, product=True):
        weights.append(graph.op(shape))
        return graph.forward(tensor, operand, weights[-1], product=product)

    stream = graph.op("bsd")
    for graph.layer in range(1, layers + 1):
        normed = weigh("bsd", graph.forward("bsd", stream, graph.forward("bs", stream)), "d", product=False)
        heads = [graph.forward("bshk", weigh("bshk", normed, "dhk")) for _ in range(3)]
        stream = graph.forward("bsd", stream, weigh("bsd", graph.forward("bshk", *heads), "hkd"), linear=True)
        normed = weigh("bsd", graph.forward("bsd", stream, graph.forward("bs", stream)), "d", product=False)
        gated = graph.forward("bsf", graph.forward("bsf", weigh("bsf", normed, "df")), weigh("bsf", normed, "df"))
        stream = graph.forward("bsd", stream, weigh("bsd", gated, "fd"), linear=True)

    graph.layer = 0
    gradients = {stream: graph.op("bsd", stream)}
    for node, operands, kind in reversed(graph.tape):
        graph.layer = graph.labels[node]
        for operand in operands:
            tensor, saved = graph.results[operand][0], [other for other in operands if other != operand] or operands
            part = gradients[node] if kind.get("linear") else graph.op(tensor, gradients[node], *saved, **kind)
            gradients[operand] = (
                graph.op(tensor, gradients[operand], part, linear=True) if operand in gradients else part
            )

    graph.layer = 0
    norm, state = graph.op(""), list(weights)
    for weight in weights:
        graph.layer, tensor = graph.labels[weight], graph.results[weight][0]
        square = graph.op("", gradients[weight])
        graph.edges.append(Edge(square, norm, conversions(*graph.results[square], graph.results[norm][1])))
        clipped = graph.op(tensor, gradients[weight], norm)
        state += [graph.op(tensor, clipped), graph.op(tensor, clipped)]
        update = graph.op(tensor, weight, *state[-2:])
        graph.edges.append(Edge(update, weight, conversions(*graph.results[update], graph.results[weight][1])))

    count, kept = len(graph.costs), set(state)
    usages = [
        Usage(node, *((0, count) if node in kept else (node, graph.last_use[node] + 1)), amounts(*result))
        for node, result in enumerate(graph.results)
    ]
    seen = {layer: itertools.count() for layer in graph.labels}
    ties = [
        (count + position if tied and 0 < layer < layers else node)
        for node, layer in enumerate(graph.labels)
        for position in [next(seen[layer])]
    ]
    problem = Problem(graph.costs, graph.edges, usages, np.zeros(1))
    least, most = problem.peak([int(usage.amounts.argmin()) for usage in usages]), problem.peak([0] * count)
    return Problem(graph.costs, graph.edges, usages, np.floor(least + room * (most - least)), ties)


@functools.cache
def amounts(tensor, options):
    return np.array([[math.ceil(4 * elements(tensor) * share(option))] for option in options], dtype=np.float64)
