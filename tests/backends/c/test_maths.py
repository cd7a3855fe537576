"""The prelude's functions against PyTorch, over the whole range, and whether loops that call them vectorise."""

import ctypes
import itertools
import math
import re
import subprocess
from pathlib import Path

import pytest
import torch

from shardwright.backends.c.toolchain import PRELUDE, find_toolchain

DTYPES = {"f32": torch.float32, "f64": torch.float64}
C_TYPES = {"f32": "float", "f64": "double"}
BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
BINARY = {"pow", "atan2", "fmod", "maximum", "minimum"}

# The float32 inputs with the largest errors known, from dense sweeps. Some lie very near a multiple of pi / 2.
HARD_INPUTS = """
    0x1.3352f2p+5 0x1.2807c8p-1 0x1.8cff3ep-2 0x1.55712cp+0 0x1.5570eap+0 0x1.80a89cp-1 0x1.55c4acp-2
    0x1.09afc8p-1 0x1.0a111ap+2 0x1.bbe4bp-3 0x1.f37c8ap+96 0x1.47d0fep+34
"""


def documented_bounds():
    """The table in the docs is the one that is tested. Maps (name, width) to (bound in ulp, whether it vectorises)."""
    text = (Path(__file__).parents[3] / "docs" / "maths.md").read_text("utf-8")
    bounds = {}
    for row in re.finditer(r"^\| (`.*`) \| ([\d.]+) \| (vector|libm) \| ([\d.]+) \| (vector|libm) \|$", text, re.M):
        for name in re.findall(r"`(\w+)`", row[1]):
            bounds[name, "f32"] = (float(row[2]), row[3] == "vector")
            bounds[name, "f64"] = (float(row[4]), row[5] == "vector")
    return bounds


BOUNDS = documented_bounds()


def loop(expression, result_type, operand_type):
    return f"""
void KERNEL(char *const *table, const int64_t *slots, int threads) {{
    {result_type} *result = ({result_type} *)table[0];
    const {operand_type} *x = (const {operand_type} *)table[1], *y = (const {operand_type} *)table[2];
    int64_t count = slots[0], key = slots[1], base = slots[2];
    #pragma omp simd
    for (int64_t i = 0; i < count; i++) result[i] = {expression};
}}
"""


SOURCES = {
    f"{name}_{width}": loop(
        f"sw_{name}_{width}({'x[i], y[i]' if name in BINARY else 'x[i]'})", C_TYPES[width], C_TYPES[width]
    )
    for name, width in BOUNDS
} | {
    "from_f16": loop("sw_from_f16(x[i])", "float", "uint16_t"),
    "from_bf16": loop("sw_from_bf16(x[i])", "float", "uint16_t"),
    "to_f16": loop("sw_to_f16(x[i])", "uint16_t", "float"),
    "to_bf16": loop("sw_to_bf16(x[i])", "uint16_t", "float"),
    "random_bits": loop("sw_random_bits(key, base + i)", "int64_t", "int64_t"),
}


@pytest.fixture(scope="module")
def toolchain(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield find_toolchain() or pytest.skip("needs a C compiler")


@pytest.fixture(scope="module")
def run(toolchain):
    kernels = dict(zip(SOURCES, toolchain.build(list(SOURCES.values())), strict=True))

    def run(name, dtype, *operands, key=0, base=0):
        result = torch.full(operands[0].shape, 77, dtype=dtype)
        table = (ctypes.c_void_p * 3)(*(tensor.data_ptr() for tensor in (result, *operands)))
        kernels[name](table, (ctypes.c_int64 * 3)(result.numel(), key, base), 1)
        return result

    return run


def special_values(dtype):
    info = torch.finfo(dtype)
    values = [0, info.tiny * info.eps, info.tiny, info.eps, 0.5, 1, 1.5, 2, 2.5, 3, 1 / info.eps + 1, info.max]
    values = torch.tensor([*values, math.inf, math.nan], dtype=dtype)
    return torch.cat([values, -values])


def neighbours(values, reach):
    bits = values.view(BITS[values.dtype])
    return (bits[:, None] + torch.arange(-reach, reach + 1, dtype=bits.dtype)).flatten().view(values.dtype)


def any_floats(dtype, count, generator):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)


def unary_samples(dtype):
    """Every magnitude, the range that models use, and the places where a function overflows or changes its method."""
    generator = torch.Generator().manual_seed(0)
    info = torch.finfo(dtype)
    limits = [math.log(info.max), math.log(info.tiny), math.log(info.tiny * info.eps), math.log2(info.max)]
    edges = [*limits, limits[0] + math.log(2), limits[2] - math.log(2), 2 / 3, 0.5**0.5, 2**-13, 4, 10, 10.054]
    edges += map(float.fromhex, HARD_INPUTS.split())
    edges = torch.tensor([*edges, *(turn * math.pi / 2 for turn in range(1, 200))], dtype=dtype)
    ordinary = [torch.randn(30_000, dtype=dtype, generator=generator) * scale for scale in (0.3, 1, 4, 50, 500, 1e5)]
    near = neighbours(torch.cat([special_values(dtype), edges, -edges]), 16)
    return torch.cat([near, any_floats(dtype, 100_000, generator), *ordinary])


def binary_samples(dtype):
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.randn(2, 50_000, dtype=dtype, generator=generator) * 4
    near_one = 1 + ordinary[0] * 1e-5
    pairs = [
        torch.cartesian_prod(*[special_values(dtype)] * 2).T,
        any_floats(dtype, 100_000, generator).view(2, -1),
        ordinary,
        torch.stack([ordinary[0], (ordinary[1] * 8).round()]),
        torch.stack([near_one, ordinary[1] * 1e6]),
    ]
    return tuple(torch.cat(pairs, dim=1))


@pytest.fixture(scope="module")
def samples():
    return {dtype: ((unary_samples(dtype),), binary_samples(dtype)) for dtype in DTYPES.values()}


def reference(name, *operands):
    """PyTorch in float64, mended where it falls short at the ends of the range."""
    # Strided operands avoid the vector code of fmod, sinh and cosh, which overflows early.
    x, *others = (torch.stack([operand, operand], dim=1).double()[:, 0] for operand in operands)
    if name == "sigmoid":
        return torch.where(x < -40, x.exp(), x.sigmoid())
    if name == "log1p":
        return torch.where(x.abs() < 1e-300, x, x.log1p())
    return getattr(torch, name)(x, *others)


def error_in_ulp(actual, expected, least_magnitude):
    info = torch.finfo(actual.dtype)
    magnitude = expected.abs().clamp(max(info.tiny, least_magnitude), info.max)
    ulp = torch.exp2(torch.frexp(magnitude).exponent.double() - 1) * info.eps
    error = ((actual.double() - expected).abs() / ulp).nan_to_num(math.inf, math.inf)
    same = (actual == expected.to(actual.dtype)) & actual.isinf() | actual.isnan() & expected.isnan()
    return error.masked_fill(same, 0)


@pytest.mark.parametrize(("name", "width"), BOUNDS)
def test_error_is_within_the_documented_bound(run, samples, name, width):
    dtype = DTYPES[width]
    operands = samples[dtype][name in BINARY]
    actual, expected = run(f"{name}_{width}", dtype, *operands), reference(name, *operands)
    # Near the zeros of lgamma, the reference itself has only a small absolute error.
    error = error_in_ulp(actual, expected, least_magnitude=1 if (name, width) == ("lgamma", "f64") else 0)
    worst = error.argmax()
    assert error[worst] <= BOUNDS[name, width][0], f"at {[operand[worst].item() for operand in operands]}"
    if name not in ("maximum", "minimum"):  # PyTorch returns either of two zeros.
        assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


def test_the_docs_list_every_function():
    defined = set(re.findall(r"\bsw_([a-z0-9]+)_(f32|f64)\(", PRELUDE))
    assert {(name, width) for name, width in defined if name not in ("bits", "fma", "copysign")} == BOUNDS.keys()


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid", "erf", "sin"])
def test_a_value_does_not_depend_on_its_place_in_the_loop(run, name):
    x = torch.randn(256, generator=torch.Generator().manual_seed(0)).abs() * 2
    one_by_one = torch.cat([run(f"{name}_f32", torch.float32, element) for element in x.split(1)])
    assert torch.equal(run(f"{name}_f32", torch.float32, x), one_by_one)


@pytest.mark.parametrize("width", DTYPES)
def test_round_values_are_exact(run, width):
    def apply(name, *operands):
        tensors = (torch.tensor(operand, dtype=DTYPES[width]) for operand in operands)
        return run(f"{name}_{width}", DTYPES[width], *tensors).tolist()

    exponents = list(range(-149, 128))
    powers = [2.0**exponent for exponent in exponents]
    assert apply("exp2", exponents) == powers
    assert apply("log2", powers) == exponents
    assert apply("log10", [10.0**exponent for exponent in range(11)]) == list(range(11))
    assert apply("pow", [3, -3, 10, 49], [2, 3, 6, 0.5]) == [9, -27, 1e6, 7]
    assert apply("exp", [0, -math.inf, -1e9]) == [1, 0, 0]
    assert apply("sigmoid", [0, math.inf, -math.inf]) == [0.5, 1, 0]
    assert apply("tanh", [30, -math.inf]) == apply("erf", [30, -math.inf]) == [1, -1]
    assert apply("cos", [0]) == apply("cosh", [0]) == apply("erfc", [0]) == [1]


def assert_same_bits(actual, expected):
    """Any NaN stands for any other: PyTorch's own scalar and vector conversions give different ones."""
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual[~actual.isnan()].view(torch.int16), expected[~expected.isnan()].view(torch.int16))


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_conversions_match_pytorch(run, samples, name, dtype):
    halves = torch.arange(1 << 16).to(torch.int16).view(dtype)
    assert_same_bits(run(f"from_{name}", torch.float32, halves), halves.float())

    ties = ((halves[:-1].double() + halves[1:].double()) / 2).float()
    overflow = torch.tensor([65520.0, -65520.0, 2.0**128 - 2.0**119])
    floats = torch.cat([neighbours(torch.cat([halves.float(), ties, overflow]), 1), *samples[torch.float32][0]])
    assert_same_bits(run(f"to_{name}", dtype, floats), floats.to(dtype))


def threefry(key, counter):
    """Threefry-2x32 with 13 rounds, as its paper defines it."""
    mask = 0xFFFFFFFF
    keys = [key & mask, key >> 32 & mask]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    first, second = (counter + keys[0]) & mask, ((counter >> 32) + keys[1]) & mask
    for number, rotation in zip(range(1, 14), itertools.cycle([13, 15, 26, 6, 17, 29, 16, 24])):
        first = (first + second) & mask
        second = (second << rotation | second >> (32 - rotation)) & mask ^ first
        if number % 4 == 0:
            stage = number // 4
            first, second = (first + keys[stage % 3]) & mask, (second + keys[(stage + 1) % 3] + stage) & mask
    return first


@pytest.mark.parametrize("key", [0, -1, 0x0123456789ABCDEF])
@pytest.mark.parametrize("base", [0, 2**32 - 20, -20])
def test_random_bits_are_threefry(run, key, base):
    bits = run("random_bits", torch.int64, torch.empty(67), key=key, base=base)
    assert bits.tolist() == [threefry(key, base + offset) for offset in range(67)]


def test_random_bits_give_the_published_answers(run):
    assert run("random_bits", torch.int64, torch.empty(1), key=0, base=0).item() == 0x9D1C5EC6
    assert run("random_bits", torch.int64, torch.empty(1), key=-1, base=-1).item() == 0xFD36D048


def test_loops_vectorise(toolchain, tmp_path):
    if "__clang__" in toolchain.macros or not re.search(r"__AVX2__|__aarch64__", toolchain.macros):
        pytest.skip("needs gcc's report, and vectors with fused multiply-add")
    scalar = {f"{name}_{width}" for (name, width), (_, vectorises) in BOUNDS.items() if not vectorises}
    expected = SOURCES.keys() - scalar
    kernels = [f'#line 1 "{name}.c"\n{SOURCES[name].replace("KERNEL", f"kernel_{name}")}' for name in sorted(expected)]
    source = tmp_path / "loops.c"
    source.write_text("\n".join([PRELUDE, *kernels]))
    command = [*toolchain.command, *toolchain.flags, "-fopt-info-vec", "-S", source.name]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"^(\w+)\.c:.*loop vectorized", report, re.M)) == expected
