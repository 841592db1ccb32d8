"""Building the kernels: the cache, the choice of compiler, other processors and platforms."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from gpupool.runtime.cpu import build
from gpupool.runtime.cpu.build import ZIG, cached_library, compile_library
from gpupool.runtime.cpu.library import CpuKernels, KernelsUnavailable, load_kernels
from tests.runtime.cpu.reference import (
    DTYPES,
    RandomWeights,
    check_block,
    check_quantized,
    check_widening,
    random_codes,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses shell scripts as compilers")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPOOL_CACHE_DIR", str(tmp_path / "a cache"))
    monkeypatch.delenv("CC", raising=False)
    return tmp_path / "a cache" / "kernels"


@pytest.fixture
def zig():
    if not importlib.util.find_spec("ziglang"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs zig: run `pip install ziglang`")


@pytest.fixture
def tiny_sources(tmp_path, monkeypatch):
    """Sources that compile at once, for tests of the cache."""
    sources = tmp_path / "native"
    sources.mkdir()
    (sources / "kernel.h").write_text("int answer = 1;\n")
    (sources / "kernels.c").write_text('#include "kernel.h"\n')
    monkeypatch.setattr(build, "SOURCES", sources)
    return sources


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def check_library(library):
    with closing(CpuKernels(library, 2)) as kernels:
        for dtype in DTYPES:
            check_block(kernels, RandomWeights(dtype, head_dim=70, extras=True))
        for dtype in (torch.bfloat16, torch.float16):
            check_widening(kernels, dtype)
        for dtype in DTYPES:
            check_quantized(kernels, *random_codes(8, 64, 37, 150, dtype))
            check_quantized(kernels, *random_codes(4, 32, 37, 150, dtype, shuffled=True))


def test_library_is_built_once_and_again_when_a_source_changes(tiny_sources, cache):
    library = cached_library()
    built = library.stat().st_mtime_ns
    assert list(cache.iterdir()) == [library]
    assert cached_library().stat().st_mtime_ns == built
    (tiny_sources / "kernel.h").write_text("int answer = 2;\n")
    assert cached_library() != library


@posix_only
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a system compiler")
def test_same_compiler_on_another_processor_gets_its_own_library(tiny_sources, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(script(tmp_path / "my cc", 'exec cc $FEATURE "$@"')))
    here = cached_library()
    monkeypatch.setenv("FEATURE", "-D__ANOTHER_INSTRUCTION_SET__")
    assert cached_library() != here


def test_processes_may_build_at_once(tiny_sources, cache):
    (tiny_sources / "kernel.h").write_text('__attribute__((visibility("default"))) int answer = 1;\n')
    code = (
        f"import ctypes, gpupool.runtime.cpu.build as b; b.SOURCES = b.Path({str(tiny_sources)!r}); "
        "ctypes.c_int.in_dll(ctypes.CDLL(str(b.cached_library())), 'answer')"
    )
    builders = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(3)]
    assert [builder.wait() for builder in builders] == [0, 0, 0]
    assert len(list(cache.iterdir())) == 1


def test_no_compiler_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(KernelsUnavailable, match=r"No C compiler.*pip install ziglang"):
        load_kernels(1)


@posix_only
@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "No such file"), ("false", "exit status 1"), ("cc 'open", "not a valid command")],
)
def test_bad_cc_is_reported_and_not_passed_over(monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(KernelsUnavailable, match=f"{cause}.*unset it"):
        load_kernels(1)


def test_compile_error_is_quoted_and_leaves_nothing_behind(tiny_sources, cache):
    (tiny_sources / "kernels.c").write_text("#error out of order\n")
    with pytest.raises(KernelsUnavailable, match="out of order"):
        load_kernels(1)
    assert not list(cache.iterdir())


def test_unwritable_cache_names_the_fix(cache):
    cache.parent.write_text("a file, where the folder should be")
    with pytest.raises(KernelsUnavailable, match="set GPUPOOL_CACHE_DIR"):
        load_kernels(1)


@posix_only
def test_zig_stands_in_for_a_broken_system_compiler(zig, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(script(tmp_path / "cc", "exit 1").parent))
    check_library(cached_library())


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("cc"), reason="needs cc on x86-64")
@pytest.mark.parametrize("processor", ["x86-64", "haswell"], ids=["sse2", "avx2"])
def test_builds_for_narrower_vectors_run(monkeypatch, processor):
    if processor == "haswell" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests run this processor's widest vectors")
    monkeypatch.setenv("CC", f"cc -march={processor}")
    check_library(cached_library())


@pytest.mark.parametrize(
    ("target", "processor", "system", "magic"),
    [
        ("x86_64-windows-gnu", "x86_64_v3", "win32", b"MZ"),
        ("x86_64-linux-gnu", "cascadelake", "linux", b"\x7fELF"),
        ("aarch64-linux-gnu", "generic", "linux", b"\x7fELF"),
        ("aarch64-macos", "apple_m1", "darwin", b"\xcf\xfa\xed\xfe"),
    ],
    ids=["windows", "avx512", "linux-arm", "macos-arm"],
)
def test_cross_compiles_without_warnings(zig, tmp_path, target, processor, system, magic):
    library = tmp_path / ("kernels.dll" if system == "win32" else "kernels.so")
    compile_library([*ZIG, "-target", target, f"-mcpu={processor}", "-Wall", "-Werror"], system, library)
    assert library.read_bytes().startswith(magic)
