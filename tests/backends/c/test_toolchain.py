"""Finding a compiler, and building, caching and calling kernels."""

import ctypes
import dataclasses
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from shardwright import Error, cache
from shardwright.backends.c import toolchain as toolchain_module
from shardwright.backends.c.toolchain import find_toolchain
from tests.fuse.compare import threads


@pytest.fixture(autouse=True)
def toolchain(tmp_path, monkeypatch):
    """The system's compiler, with an empty cache."""
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path / "cache"))
    return find_toolchain() or pytest.skip("needs a C compiler")


@pytest.fixture
def wrap(toolchain, tmp_path):
    """Makes a script that runs some shell code, and then the system's compiler."""

    def wrap(name, code=""):
        script = tmp_path / "bin" / name
        script.parent.mkdir(exist_ok=True)
        search_path = shlex.quote(os.environ["PATH"])
        script.write_text(f'#!/bin/sh\nPATH={search_path}\n{code}\nexec {shlex.join(toolchain.command)} "$@"\n')
        script.chmod(0o755)
        return script

    return wrap


@pytest.fixture
def compiled(monkeypatch):
    """The text of every file that is given to the compiler from now on."""
    files, run = [], subprocess.run

    def record(line, **options):
        files.append(options["input"])
        return run(line, **options)

    monkeypatch.setattr(subprocess, "run", record)
    return files


def forget_loaded_kernels():
    toolchain_module._loaded_kernels.clear()
    toolchain_module._loaded_libraries.clear()


def kernel(body, before=""):
    return f"""{before}
void KERNEL(char *const *table, const int64_t *slots, int threads) {{
    int64_t *result = (int64_t *)table[0];
    {body}
}}"""


def constant(number):
    return kernel("*result = KERNEL_value();", f"static int64_t KERNEL_value(void) {{ return {number}; }}")


def call(function, *slots, threads=1, result=None):
    result = ctypes.c_int64(-1) if result is None else result
    function((ctypes.c_void_p * 1)(ctypes.addressof(result)), (ctypes.c_int64 * len(slots))(*slots), threads)
    return result.value


def test_kernels_come_back_in_order_and_duplicates_compile_once(toolchain, compiled):
    numbers = [101, 102, 101, 103]
    assert [call(function) for function in toolchain.build([constant(number) for number in numbers])] == numbers
    assert "".join(compiled).count("return 101;") == 1


def test_building_nothing_compiles_nothing(toolchain, compiled):
    assert toolchain.build([]) == compiled == []


@pytest.mark.parametrize(("cores", "files"), [(1, 1), (2, 2), (64, 3)])
def test_there_is_a_file_per_core(toolchain, compiled, monkeypatch, cores, files):
    monkeypatch.setattr(toolchain_module, "_available_cores", lambda: cores)
    assert [call(function) for function in toolchain.build([constant(number) for number in range(3)])] == [0, 1, 2]
    assert len(compiled) == files


def test_kernels_are_cached_one_by_one(toolchain, compiled):
    toolchain.build([constant(101), constant(102)])
    forget_loaded_kernels()
    compiled.clear()
    assert [call(function) for function in toolchain.build([constant(102), constant(103)])] == [102, 103]
    assert [("return 102;" in text, "return 103;" in text) for text in compiled] == [(False, True)]


def test_two_processes_fill_one_cache_and_a_third_never_starts_the_compiler(wrap, tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setenv("CC", str(wrap("logged", f"echo started >> {log}")))
    script = f"""
import ctypes
from shardwright.backends.c.toolchain import find_toolchain
result = ctypes.c_int64()
find_toolchain().build([{constant(7)!r}])[0]((ctypes.c_void_p * 1)(ctypes.addressof(result)), None, 1)
assert result.value == 7
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]
    log.unlink()
    assert call(find_toolchain().build([constant(7)])[0]) == 7
    assert not log.exists()


@pytest.mark.parametrize("kind", ["toolchain", "kernel", "library"])
def test_a_truncated_entry_is_rebuilt_and_running_kernels_are_unharmed(toolchain, kind):
    (running,) = toolchain.build([constant(5)])
    (path,) = cache.folder().glob(f"{kind}.*")
    size = path.stat().st_size
    os.truncate(path, size // 2)
    forget_loaded_kernels()
    assert call(find_toolchain().build([constant(5)])[0]) == call(running) == 5
    assert path.stat().st_size == size


def test_a_cached_library_that_does_not_load_is_rebuilt(toolchain):
    cache.store("library", "foreign", b"for another system")
    cache.store("kernel", cache.digest(toolchain.identity, constant(5)), b"foreign")
    assert call(toolchain.build([constant(5)])[0]) == 5


def test_kernels_run_without_a_writable_cache_and_compile_once(tmp_path, monkeypatch, compiled):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="SHARDWRIGHT_CACHE") as caught:
        assert [call(find_toolchain().build([constant(5)])[0]) for _ in range(2)] == [5, 5]
    assert len(caught) == len(compiled) == 1


def test_kernels_load_from_the_cache_folder_if_the_temporary_folder_forbids_it(toolchain, monkeypatch):
    load = ctypes.CDLL

    def refuse_temporary_folder(path):
        if cache.folder() not in Path(path).parents:
            raise OSError("failed to map segment from shared object")
        return load(path)

    monkeypatch.setattr(ctypes, "CDLL", refuse_temporary_folder)
    assert call(toolchain.build([constant(5)])[0]) == 5


def test_identity_covers_flags_processor_and_prelude(toolchain, monkeypatch):
    identities = {
        toolchain.identity,
        dataclasses.replace(toolchain, flags=(*toolchain.flags, "-O1")).identity,
        dataclasses.replace(toolchain, macros=toolchain.macros + "\n#define __NEW_VECTORS__ 1").identity,
    }
    monkeypatch.setattr(toolchain_module, "PRELUDE", toolchain_module.PRELUDE + "\n")
    assert len(identities | {dataclasses.replace(toolchain).identity}) == 4


def test_another_processor_probes_for_itself(monkeypatch, compiled):
    find_toolchain()
    assert not compiled
    monkeypatch.setattr(toolchain_module, "_processor", lambda: "another")
    find_toolchain()
    assert compiled


def test_a_replaced_compiler_does_not_get_the_old_kernels(wrap, monkeypatch):
    for version in (1, 22):
        monkeypatch.setenv("CC", str(wrap("upgraded", f'set -- -DVERSION={version} "$@"')))
        assert call(find_toolchain().build([constant("VERSION")])[0]) == version


def test_cc_may_carry_arguments(toolchain, monkeypatch):
    monkeypatch.setenv("CC", shlex.join([*toolchain.command, "-DCHOSEN=9"]))
    assert call(find_toolchain().build([constant("CHOSEN")])[0]) == 9


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "true", "'unbalanced"])
def test_a_cc_that_does_not_work_is_no_toolchain(monkeypatch, command):
    monkeypatch.setenv("CC", command)
    assert find_toolchain() is None


def test_the_search_follows_path_and_passes_over_a_broken_compiler(wrap, monkeypatch):
    broken, working = wrap("cc", "exit 1"), wrap("clang")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(broken.parent))
    assert find_toolchain().command == (str(working),)
    monkeypatch.setenv("PATH", str(broken.parent / "nothing"))
    assert find_toolchain() is None


def test_a_compiler_without_native_flags_still_works(wrap, monkeypatch):
    monkeypatch.setenv("CC", str(wrap("plain", 'for word in "$@"; do case $word in *=native) exit 1;; esac; done')))
    assert call(find_toolchain().build([kernel("*result = sw_exp_f32(slots[0]);")])[0], 3) == 20


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (kernel("*result = undeclared_name;"), r"(?s)\.c:4:.*undeclared_name"),
        (kernel("*result = sw_unknown_f32(1);"), "sw_unknown_f32"),
        ("void misnamed(void) {}", "function named KERNEL"),
    ],
    ids=["variable", "function", "no kernel"],
)
def test_a_failure_says_what_is_wrong_every_time(toolchain, source, message):
    for _ in range(2):
        with pytest.raises(Error, match=message):
            toolchain.build([source])


def test_arithmetic_is_as_written(toolchain):
    wraps = kernel("*result = slots[0] + 1 < slots[0];")
    rounds_twice = kernel("float x = slots[0], y = slots[1]; *result = x * x - y;")
    wraps, rounds_twice = toolchain.build([wraps, rounds_twice])
    assert call(wraps, 2**63 - 1) == 1
    assert call(rounds_twice, 4097, 4097**2 - 1) == 0


@pytest.mark.parametrize("compiler", ["plain", "clang"])
def test_kernels_run_on_all_threads_whether_or_not_the_compiler_has_openmp(wrap, monkeypatch, compiler):
    plain = wrap("plain", 'for word in "$@"; do case $word in -fopenmp) exit 1;; esac; done')
    monkeypatch.setenv("CC", str(plain) if compiler == "plain" else compiler)
    note_thread = """
    void *pthread_self(void);
    static void KERNEL_rows(char *const *table, const int64_t *slots, int64_t start, int64_t stop) {
        for (int64_t row = start; row < stop; row++) ((void **)table[0])[row] = pthread_self();
    }"""
    toolchain = find_toolchain() or pytest.skip(f"needs {compiler}")
    (function,) = toolchain.build([kernel("sw_run_rows(KERNEL_rows, table, slots, threads);", note_thread)])
    for count in (1, 2, 3):
        owners = (ctypes.c_int64 * 7)()
        with threads(3):
            function((ctypes.c_void_p * 1)(ctypes.addressof(owners)), (ctypes.c_int64 * 1)(7), count)
        assert all(owners) and len(set(owners)) == count


def test_python_runs_while_a_kernel_does(toolchain):
    wait_for_reply = """
    volatile int64_t *shared = result;
    *shared = 1;
    for (int64_t patience = 1L << 35; *shared == 1 && patience; patience--) {}
    *shared += 10;"""
    (function,) = toolchain.build([kernel(wait_for_reply)])
    shared = ctypes.c_int64(0)
    thread = threading.Thread(target=call, args=(function,), kwargs={"result": shared})
    thread.start()
    while shared.value == 0 and thread.is_alive():
        thread.join(0.001)
    shared.value = 2
    thread.join()
    assert shared.value == 12
