"""Reads the code that a V100 and a T4 would run. Needs CUDA 12's cuobjdump and no GPU."""

import functools
import itertools
import re
import shutil
import subprocess

import pytest
import voltur
from voltur import _plan

from tools import sass

pytestmark = pytest.mark.xdist_group("machine code")  # so that one worker disassembles


def library(sm):
    if not voltur.available(sm) or not shutil.which("cuobjdump"):
        pytest.skip(f"needs the sm{sm} library and cuobjdump")
    return voltur.library_path(sm)


@functools.cache
def with_products(sm):
    products = "attention_(fwd|bwd_.*)|paged_(prefill|decode|gather)|gated.*|linear|transition"
    products += "|triangle_output|single_gemm|matmul_(shallow|streaming)|quantized_matmul"
    pattern = f"::({products}|(mhc|kept)_projection)_kernel"
    wanted = [k for k in sass.kernels(library(sm), sm) if re.search(pattern, k.name)]
    return sass.disassemble(library(sm), sm, wanted)


def named(sm, pattern=""):
    found = {k: code for k, code in with_products(sm).items() if re.search(pattern, k.name)}
    assert found
    return found


@pytest.mark.parametrize(("sm", "code"), [(70, 70), (75, 75), (80, 80), (80, 90)])
def test_no_kernel_spills(sm, code):
    kernels = sass.kernels(library(sm), code)
    assert len(kernels) > 100
    assert [kernel.name for kernel in kernels if kernel.stack_bytes] == []


@pytest.mark.parametrize(("sm", "shape"), [(70, "884"), (75, "1688"), (80, "16816")])
def test_products_run_on_tensor_cores_and_sum_in_float32(sm, shape):
    for kernel, code in named(sm).items():
        assert code.count(rf"HMMA\.{shape}\.F32") > 0, kernel.name
        assert code.count(r"HMMA\.\d+\.F16") == 0, kernel.name
        if re.search("mhc_projection_kernel.*false>|signed char", kernel.name):
            continue  # these read no whole chunks of their large operand
        assert code.count(r"(LDG\.E|LDGSTS).*\.128") > 0, kernel.name


@pytest.mark.parametrize("sm", [70, 75, 80])
def test_tiles_leave_in_whole_chunks(sm):
    tiled = "attention_(fwd|bwd_dq|bwd_dkv)|gated|linear|transition|triangle_output|.*_gemm"
    for kernel, code in named(sm, f"::({tiled})_kernel").items():
        # float32 leaves in pairs, with which a row's lanes fill whole sectors.
        assert code.count(r"STG\.E\.64" if "float>" in kernel.name else r"STG\.E\.128"), kernel.name
        # Without an aligned bias, bwd_dq may also write one sum for each of a lane's rows.
        # A tile would take 8 or more.
        row_sums = 4 if re.search(r"bwd_dq.*BiasPath\)[02]", kernel.name) else 0
        assert code.count(r"STG\.E(\.SYS)?\s") <= row_sums, kernel.name


@pytest.mark.parametrize(("sm", "budget"), [(70, 22), (75, 14)])
@pytest.mark.parametrize("bias_path", [0, 1])
def test_instructions_per_exponential_in_attention(sm, budget, bias_path):
    for code in named(sm, rf"Pass\)0, 32, \(.*BiasPath\){bias_path}, voltur::Half>").values():
        (loop,) = code.innermost_loops_with("HMMA")
        assert loop.count(r"MUFU\.EX2") == 32  # a lane's scores in one tile, and no others
        assert len(loop) / 32 <= budget


@pytest.mark.parametrize(("sm", "limit"), [(70, 96 << 10), (75, 64 << 10), (80, 99 << 10)])
def test_every_plan_fits_its_card(sm, limit):
    launches = []
    for backward in (False, True):
        for dim, (bias, aligned) in itertools.product(range(1, 257), [(0, 0), (1, 0), (1, 1)]):
            problem = _plan.Attention(
                1, 2, 2, 2, 64, 64, dim, dim, has_bias=bool(bias), bias_is_aligned=bool(aligned)
            )
            launches += problem.launches(sm, backward)
        launches += [_plan.gated(sm, 99, depth, 256, backward) for depth in (128, 1536)]
        launches += [_plan.norm(99, width, 4, backward) for width in range(1, 16385)]
    for depth, gated in itertools.product((64, 128, 256, 512), (False, True)):
        launches.append(_plan.linear(sm, 99, depth, 32, gated).launch)
        launches += [
            _plan.transition(sm, 99, depth, width, gated).launch for width in (64, 256, 512)
        ]
        launches.append(_plan.triangle_output(sm, 99, depth, depth, depth).launch)
    for dim, rope_dim in [(64, 0), (256, 0), (256, 32), (512, 64)]:
        launches.append(
            _plan.Paged(1, 1, 1, 16, 1, dim, dim, 16, 9, False, rope_dim, 9).attention(sm)[0]
        )
    launches.append(_plan.Matmul(1, 16, 4096, 64).quantized(sm, 4))
    launches.append(_plan.single(sm, 9, 9, 128))
    launches += [_plan.Matmul(1, 99, depth, 99).shallow(sm) for depth in (64, 256)]
    launches += [_plan.Matmul(1, rows, 999, 99).streaming(sm, 40).launch for rows in (1, 99)]
    assert 0 < max(launch.shared_bytes for launch in launches) <= limit


def test_a_tiny_attention_takes_threads_not_tiles():
    (launch,) = _plan.Attention(1, 128, 4, 4, 1, 4, 16, 16).launches(75, False)
    assert launch.blocks * launch.threads == 128 * 4 * 2


@pytest.mark.parametrize("sm", [70, 75, 80])
def test_a_library_holds_ptx_and_needs_only_glibc(sm):
    def output(*command):
        return subprocess.run(
            [*command, library(sm)], check=True, capture_output=True, text=True
        ).stdout

    assert f"sm_{sm}.ptx" in output("cuobjdump", "--list-ptx")
    needed = set(re.findall(r"NEEDED.*\[([a-z+-]+)", output("readelf", "-d")))
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "librt", "libpthread", "ld-linux-x"}
    exported = output("nm", "-D", "--defined-only", "--format=just-symbols").split()
    assert all(symbol.startswith("voltur_") for symbol in exported)
