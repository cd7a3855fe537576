"""Available memory, on fake /proc and /sys trees."""

import pytest
import torch

from shardwright.cluster.memory import fair_parts, memory_pools

VERSION_2 = {
    "proc/self/cgroup": "0::/job/task\n",
    "sys/fs/cgroup/job/task/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "5000\n",
    "sys/fs/cgroup/job/memory.current": "3000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 2000\ninactive_file 1000\n",
}
# In a container the path is the one outside it, and the limit is found at the top of the mount.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/container/abc\n4:memory:/container/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 1000\n",
}


@pytest.mark.parametrize(("files", "expected"), [({}, 8192), (VERSION_2, 3000), (VERSION_1, 3000)])
def test_the_tightest_limit_counts_and_cache_is_free(files, expected, tmp_path):
    for name, text in {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert fair_parts([memory_pools(torch.device("cpu"), root=tmp_path)]) == [expected]


def test_a_pool_is_divided_among_the_ranks_that_draw_on_it():
    pools = [{"machine": 900, "container": 400}, {"machine": 900, "container": 400}, {"machine": 900}, {"other": 50}]
    assert fair_parts(pools) == [200, 200, 300, 50]
