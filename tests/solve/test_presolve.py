"""Each reduction removes what it should. That they keep the optimum is tested against brute force."""

import numpy as np

from shardwright.solve import Edge, Problem, Usage
from shardwright.solve.network import merge_ties
from shardwright.solve.presolve import presolve
from shardwright.solve.state import Clock, SearchState

AGREE = 10 - 10 * np.eye(3)
FOLLOW = np.where(np.eye(3), 0.0, np.inf)


def presolved(problem):
    network, _ = merge_ties(problem)
    return presolve(SearchState(network, Clock(60), gap=0), network, exact=True).network


def clique(nodes):
    return [Edge(source, target, AGREE) for source in range(nodes) for target in range(source)]


def test_ties_leave_one_node_and_one_table_for_each_pair():
    edges = [Edge(node, node + 1, AGREE) for node in range(5)] + [Edge(0, 2, np.diag([1.0, 2.0, 3.0]))]
    network, groups = merge_ties(Problem([np.ones(3)] * 6, edges, ties=[8, 5] * 3))
    assert groups.tolist() == [0, 1] * 3
    assert network.costs.tolist() == [4, 5, 6, 3, 3, 3]
    assert {pair: table.tolist() for pair, table in network.tables.items()} == {(0, 1): (5 * AGREE).tolist()}


def test_a_ring_is_eliminated_whole():
    edges = [Edge(node, (node + 1) % 50, AGREE) for node in range(50)]
    network = presolved(Problem([np.array([3.0, 1.0, 2.0])] * 50, edges))
    assert (len(network.sizes), network.constant) == (0, 50)


def test_followers_merge_with_their_memory():
    edges = clique(4) + [Edge(node, node + 4, FOLLOW) for node in range(4)]
    usages = [Usage(node, 0, 1, np.array([[1.0], [2.0], [3.0]])) for node in range(8)]
    network = presolved(Problem([np.zeros(3)] * 8, edges, usages, np.array([16.0])))
    assert network.sizes.tolist() == [3] * 4
    assert network.memory.amounts.tolist() == [0, 2, 4] * 4
    assert network.memory.capacity.tolist() == [8]


def test_a_dominated_choice_stays_only_if_it_saves_memory():
    costs = [np.array([0.0, 1.0, 99.0])] * 4
    usages = [Usage(node, 0, 1, np.array([[2.0], [2.0], [1.0]])) for node in range(4)]
    for limit, size in ((7.0, 3), (8.0, 2)):
        network = presolved(Problem(costs, clique(4), usages, np.array([limit])))
        assert network.sizes.tolist() == [size] * 4


def test_only_the_peak_of_nested_intervals_is_kept():
    usages = [Usage(node, node, 20 - node, np.array([[1.0], [2.0], [3.0]])) for node in range(6)]
    network = presolved(Problem([np.zeros(3)] * 6, clique(6), usages, np.array([9.0])))
    assert network.memory.capacity.tolist() == [3]
