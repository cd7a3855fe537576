"""Whether a job survives: random kills, a thousand steps, and torchrun's restarts on two hosts.

python -m benchmarks.endurance kills
python -m benchmarks.endurance memory
python -m benchmarks.endurance hosts      # as root, or under `unshare -rn`
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks.clusters import CLUSTERS, BenchmarkError, emulate, running
from tests.checkpoint.training import UNEQUAL, set_up, train, train_step, whole_state
from tests.oracle import assert_same, cluster, our_generator
from tests.ranks import LOOPBACK, RankPool

TIMEOUT_SECONDS, HOST_STEPS, SAVE_EVERY = 45, 100, 4
STEPPING, SAVING = 1, 2
SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "shardwright.frontends.decorators",
    "tests.checkpoint.training",
]


def resume_and_train(checkpoint: Path, ranks: int, last: int, tell: Callable[[int, int], Any]) -> None:
    """Saves every few steps. It tells what it is about to do, and the last step whose save has returned."""
    warnings.filterwarnings("ignore", ".*rebalance")  # The cluster is made up, so that a tiny model is split.
    state, step = set_up(), sw.parallelize(train_step, cluster=cluster(UNEQUAL[:ranks]), backend="reference")
    done = sw.load(checkpoint, **state)["step"] if checkpoint.exists() else 0
    for number in range(done + SAVE_EVERY, last + 1, SAVE_EVERY):
        train(step, state, SAVE_EVERY)
        tell(SAVING, number - SAVE_EVERY)
        sw.save(checkpoint, **state, step=number)
        tell(STEPPING, number)


def require_unbroken(checkpoint: Path, least: int) -> int:
    """The checkpoint is not older than step `least`, and is what eager PyTorch has reached by then, uninterrupted."""
    loaded = set_up(seed=1)
    done = sw.load(checkpoint, **loaded)["step"]
    if done < least:
        raise BenchmarkError(f"the save of step {least} had finished, but the checkpoint is of step {done}")
    expected = set_up()
    train(train_step, expected, done, our_generator)
    assert_same(whole_state(loaded), whole_state(expected), tolerance=1e-7)
    return done


def wait_until(condition: Callable[[], Any], what: str, seconds: float = 200) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"waited {seconds} s in vain for {what}")
        time.sleep(0.002)


def _victim(rank: int, ranks: int, folder: Path, store: Path, doing: Any, saved: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=TIMEOUT_SECONDS), ranks, rank)

    def tell(activity: int, number: int) -> None:
        doing[rank], saved[rank] = activity, number

    try:
        resume_and_train(folder / "checkpoint", ranks, sys.maxsize, tell)
    except sw.Error as error:
        sys.exit(3 if "lost contact" in str(error) else str(error))


@contextlib.contextmanager
def _job(folder: Path, number: int, ranks: int) -> Iterator[tuple[list[Any], Any, Any]]:
    """Yields once the ranks are training and saving."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    doing, saved = context.RawArray("q", ranks), context.RawArray("q", ranks)
    shared = ranks, folder, folder / f"store-{number}", doing, saved
    job = [context.Process(target=_victim, args=(rank, *shared), daemon=True) for rank in range(ranks)]
    try:
        for process in job:
            process.start()
        wait_until(lambda: all(doing), "the first step")
        first = max(saved)
        wait_until(lambda: min(saved) > first, "a save")
        yield job, doing, saved
    finally:
        for process in job:
            process.kill()
            process.join()


def kills(folder: Path, count: int, seed: int) -> None:
    """Each round resumes the last on one to three ranks. In the last of all, a rank is frozen and not killed."""
    chance, during_saves, slowest = random.Random(seed), 0, 0.0
    for number in range(count + 1):
        ranks, freezes = chance.choice((1, 2, 2, 3, 3)) if number < count else 2, number == count
        with _job(folder, number, ranks) as (job, doing, saved):
            time.sleep(chance.uniform(0, 0.5))
            rank = chance.randrange(ranks)
            os.kill(job[rank].pid, signal.SIGSTOP if freezes else signal.SIGKILL)
            start, others = time.monotonic(), job[:rank] + job[rank + 1 :]
            wait_until(lambda others=others: not any(process.is_alive() for process in others), "the others to end")
            seconds = time.monotonic() - start
            if any(process.exitcode != 3 for process in others):
                raise BenchmarkError("a rank ended without saying that it had lost contact")
        done, was_saving = require_unbroken(folder / "checkpoint", max(saved)), doing[rank] == SAVING
        print(
            f"{'Froze' if freezes else 'Killed'} rank {rank} of {ranks} in a {'save' if was_saving else 'step'}: "
            f"the others ended in {seconds:.2f} s, and the checkpoint has step {done}.",
            flush=True,
        )
        if not freezes:
            during_saves, slowest = during_saves + was_saving, max(slowest, seconds)
    print(f"{count} kills, {during_saves} during a save, lost nothing. The others ended within {slowest:.2f} s.")


def _watch_memory(folder: Path, steps: int) -> list[tuple[int, int, int]]:
    """The resident bytes, Python objects and open files after each tenth of the run, which ends with a save."""
    warnings.filterwarnings("ignore", ".*rebalance")
    state, step, readings = set_up(), sw.parallelize(train_step, cluster=cluster(UNEQUAL[:2]), tune=0), []
    for _ in range(10):
        train(step, state, steps // 10)
        sw.save(folder / "checkpoint", **state)
        sw.gather(state["model"])
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        readings.append((resident, sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))))
    return readings


def memory(folder: Path, steps: int) -> None:
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # PyTorch's record of its last 2,000 collectives takes long to fill up.
    with contextlib.closing(RankPool(2)) as pool:
        results = pool.run(_watch_memory, folder, steps)
    for rank, readings in enumerate(results):
        resident, blocks, files = zip(*readings, strict=True)
        print(f"Rank {rank}: resident KiB {[x >> 10 for x in resident]}\n  Python blocks {blocks}\n  files {files}")
        # The first few saves and gathers still fill Python's caches. One block a step would show in the second half.
        if resident[-1] - resident[1] > 1 << 18 or blocks[-1] - blocks[4] >= steps // 2 or files[-1] > files[1]:
            raise BenchmarkError(f"rank {rank} grew")
    print(f"{steps} steps, with ten saves and ten gathers, showed no growth.")


def _host_rank(folder: Path) -> None:
    """What torchrun starts. Its file has its process id, the number of ranks and its last finished save."""
    ranks, note = int(os.environ["WORLD_SIZE"]), folder / f"host-{os.environ['HOST_NUMBER']}"

    def tell(_: int, number: int) -> None:
        note.with_suffix(".new").write_text(f"{os.getpid()} {ranks} {number}")
        note.with_suffix(".new").replace(note)

    resume_and_train(folder / "checkpoint", ranks, HOST_STEPS, tell)


def hosts(folder: Path) -> None:
    """First a rank is killed, and torchrun restarts both. Then its host goes too, and the other carries on alone."""

    def note(host: int) -> list[int]:
        file = folder / f"host-{host}"
        return [int(word) for word in file.read_text().split()] if file.exists() else [0, 0, 0]

    with emulate(CLUSTERS["slowlink"]) as entrances, contextlib.ExitStack() as stack:
        agents, log = [], stack.enter_context((folder / "log").open("w"))
        for host, entrance in enumerate(entrances):
            command = [*entrance, f"HOST_NUMBER={host}", sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=192.0.2.1:29400"]
            command += [f"--local-addr=192.0.2.{host + 1}", f"--rdzv-conf=is_host={1 - host},last_call_timeout=20"]
            command += ["-m", "benchmarks.endurance", "host-rank", "--folder", str(folder)]
            agents.append(stack.enter_context(running(command, stdout=log, stderr=log)))
            stack.callback(agents[-1].wait)
            stack.callback(agents[-1].terminate)  # torchrun then ends its rank.
        try:
            for whole_host, least in ((False, 20), (True, 60)):
                wait_until(lambda least=least: note(1)[1] == 2 and note(1)[2] >= least, f"step {least} on two hosts")
                (survivor, _, _), (victim, _, saved) = note(0), note(1)
                for process in (agents[1].pid, victim)[not whole_host :]:
                    os.kill(process, signal.SIGKILL)
                start = time.monotonic()
                wait_until(lambda survivor=survivor: _has_ended(survivor), "the other host's rank to end")
                ended = time.monotonic() - start
                wait_until(lambda survivor=survivor: note(0)[0] != survivor, "a restart")
                print(
                    f"Killed the second {'host' if whole_host else 'rank'} after step {saved}. The other rank ended in "
                    f"{ended:.1f} s, and training went on after {time.monotonic() - start:.0f} s, on {note(0)[1]}.",
                    flush=True,
                )
            if agents[0].wait(200):
                raise BenchmarkError("torchrun failed")
        except BenchmarkError:
            print((folder / "log").read_text()[-6000:], file=sys.stderr)
            raise
    print(f"After {require_unbroken(folder / 'checkpoint', HOST_STEPS)} steps, the state is that of eager PyTorch.")


def _has_ended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__.splitlines()[0])
    parser.add_argument("trial", choices=["kills", "memory", "hosts", "host-rank"], metavar="{kills,memory,hosts}")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="for the ranks and the moments of the kills")
    parser.add_argument("--steps", type=int, default=1000, help="for memory")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.trial == "host-rank":
        _host_rank(options.folder)
        return 0
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="endurance-") as name:
        folder, os.environ["SHARDWRIGHT_CACHE"] = Path(name), os.path.join(name, "cache")
        trials = {
            "kills": lambda: kills(folder, options.kills, options.seed),
            "memory": lambda: memory(folder, options.steps),
            "hosts": lambda: hosts(folder),
        }
        try:
            trials[options.trial]()
        except BenchmarkError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
