"""How NVIDIA's libraries are found, with the real NVRTC from pip's wheels and the simulator as the driver."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomllib

ROOT = Path(__file__).resolve().parents[2]
SIMULATOR = ROOT / "build/simulator"
#: Where scripts/test-python has put the wheels of the oldest version that is supported, and of a recent one.
WHEELS = {12: ROOT / "build/nvidia/12", 13: ROOT / "build/nvidia/13"}
NVRTC = {
    12: WHEELS[12] / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
    13: WHEELS[13] / "nvidia/cu13/lib/libnvrtc.so.13",
}
INSTALL = "pip install 'nvidia-cuda-nvrtc-cu12>=12.4' 'nvidia-cublas-cu12>=12.4'"
INFO = "import sys, warmfuse.__main__; sys.argv[1:] = ['info']; warmfuse.__main__.main()"

pytestmark = pytest.mark.skipif(not (ROOT / "build/bin/cuda_tests").exists(), reason="needs: scripts/test")


def link(folder, **targets):
    folder.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        (folder / name).symlink_to(target)
    return folder


def link_nvrtc(folder, major):
    return link(folder, **{file.name: file for file in NVRTC[major].parent.glob("*.so.*")})


def mock(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=source, text=True, check=True)
    return path


@pytest.fixture
def machine(tmp_path):
    """Runs a script where the loader's path has a driver for CUDA 12.4 and cuBLASLt, and returns all that it prints.

    Such a driver cannot use this machine's own toolkit, so that is as good as absent.
    """
    (blas,) = SIMULATOR.glob("libcublasLt.so.*")
    driver = link(tmp_path / "driver", **{"libcuda.so.1": SIMULATOR / "libcuda.so.1", "libcublasLt.so.12": blas})

    def run(script=INFO, *, packages=(), **settings):
        unset = ("VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        environment |= {"LD_LIBRARY_PATH": driver, "WARMFUSE_SIMULATOR_DRIVER": "12040", "WARMFUSE_DISK_CACHE_MB": "0"}
        script = f"import sys; sys.path += {list(map(str, packages))}\n{script}"
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment | settings, capture_output=True, text=True, timeout=120
        )
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize(("driver", "major"), [(12010, 12), (12090, 12), (13000, 13), (14000, 13)])
def test_the_newest_wheel_that_the_driver_can_run_is_taken(machine, driver, major):
    report = machine(packages=WHEELS.values(), WARMFUSE_SIMULATOR_DRIVER=str(driver))
    assert re.search(rf"NVRTC {major}\.\d+, from {re.escape(str(NVRTC[major]))}\n", report)
    assert "none usable" not in report


@pytest.mark.parametrize("major", [12, 13])
def test_a_wheel_compiles_where_it_lies(machine, major):
    script = "import warmfuse as wf; print(wf.cuda.is_available()); wf.rand(4, device='cuda').exp()"
    output = machine(script, packages=[WHEELS[major]], WARMFUSE_SIMULATOR_DRIVER="13000", WARMFUSE_LOG="cuda=debug")
    assert output.startswith("True\n")
    assert "for 'sm_90'" in output
    assert "a real cubin holds no PTX" in output  # The simulator has been given what a GPU would run.


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("CUDA_HOME", "lib64"),
        ("CUDA_PATH", "lib"),
        ("CONDA_PREFIX", "lib"),
        ("CONDA_PREFIX", "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib"),
        ("VIRTUAL_ENV", "lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib"),
    ],
)
def test_a_toolkit_or_an_active_environment_is_searched(machine, tmp_path, variable, folder):
    folder = link_nvrtc(tmp_path / "a root" / folder, 12)
    assert f"NVRTC 12.4, from {folder}/libnvrtc.so.12\n" in machine(**{variable: tmp_path / "a root"})


def test_what_is_loaded_comes_first_and_then_the_loaders_path_and_then_wheels(machine, tmp_path):
    toolkit = link_nvrtc(tmp_path / "toolkit/lib64", 13)
    common = {"WARMFUSE_SIMULATOR_DRIVER": "13000", "CUDA_HOME": toolkit.parent, "packages": [WHEELS[12]]}
    assert f"from {NVRTC[12]}\n" in machine(**common)
    common["LD_LIBRARY_PATH"] = f"{tmp_path / 'driver'}::{toolkit}"
    assert f"from {toolkit}/libnvrtc.so.13\n" in machine(**common)
    assert f"from {NVRTC[12]}\n" in machine(f"import ctypes; ctypes.CDLL({str(NVRTC[12])!r})\n{INFO}", **common)


def test_a_library_that_will_not_do_is_named_and_passed_over(machine, tmp_path):
    old = mock(tmp_path / "old/lib/libnvrtc.so.12", "int nvrtcVersion(int* a, int* b) { *a = 12; *b = 1; return 0; }")
    damaged = link(tmp_path / "damaged/lib") / "libnvrtc.so.12"
    damaged.write_text("Not a library.")
    roots = {"CONDA_PREFIX": tmp_path / "old", "CUDA_HOME": tmp_path / "damaged"}
    report = machine(**roots)
    assert f"Passed over {old}: it is version 12.1." in report
    assert f"Passed over {damaged}: " in report
    whole = link_nvrtc(tmp_path / "whole/lib", 12)
    assert f"NVRTC 12.4, from {whole}" in machine(**roots, CUDA_PATH=whole.parent)


def test_nvrtc_without_its_builtins_is_passed_over(machine, tmp_path):
    alone = link(tmp_path / "half/lib") / NVRTC[12].name
    alone.write_bytes(NVRTC[12].read_bytes())
    assert f"Passed over {alone}: libnvrtc-builtins.so.12.4: " in machine(CUDA_HOME=tmp_path / "half")


def test_a_missing_library_is_named_with_the_command_that_installs_it(machine, tmp_path):
    script = "import warmfuse as wf; print(wf.cuda.is_available()); x = wf.tensor([[1.0] * 8] * 8).cuda(); x @ x"
    output = machine(script)
    assert output.startswith("False\n")
    for text in (output, machine()):
        assert "NVRTC 12.4 or later, for a driver of CUDA 12.4, was not found." in text
        assert INSTALL in text

    (tmp_path / "driver/libcublasLt.so.12").unlink()
    output = machine(script, packages=[WHEELS[12]])
    assert output.startswith("False\n")
    for text in (output, machine(packages=[WHEELS[12]])):
        assert "cuBLASLt 12.4 or later, for a driver of CUDA 12.4, was not found." in text
        assert INSTALL in text


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_the_advice_is_what_the_extra_installs(extra):
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    assert " ".join(map(repr, packages)) in (ROOT / "src/jit/cuda/libraries.cpp").read_text()


def test_an_old_driver_is_blamed_for_its_age_and_not_for_a_symbol(machine, tmp_path):
    old = mock(tmp_path / "old/libcuda.so.1", "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }")
    assert "the driver is for CUDA 11.8, and warmfuse needs 12.1" in machine(LD_LIBRARY_PATH=old.parent)


def test_a_gpu_that_is_too_old_is_not_available(machine):
    script = f"import warmfuse as wf; print(wf.cuda.is_available(), flush=True)\n{INFO}"
    output = machine(script, packages=[WHEELS[12]], WARMFUSE_SIMULATOR_ARCH="70")
    assert output.startswith("False\n")
    assert "it is sm_70, and warmfuse needs sm_75" in output


def test_the_drivers_and_nvrtcs_functions_in_use_are_in_cuda_12_4(tmp_path):
    for header in ("cuda_runtime/include/cuda.h", "cuda_nvrtc/include/nvrtc.h"):
        shutil.copy(WHEELS[12] / "nvidia" / header, tmp_path)
    toolkit = re.search("WARMFUSE_CUDA_INCLUDE_DIR:PATH=(.*)", (ROOT / "build/CMakeCache.txt").read_text())[1]
    subprocess.run([ROOT / "tests/cuda/check-declarations", tmp_path, toolkit], check=True)


def test_both_wheels_compile_every_kernel_of_the_workloads_without_spills():
    def compile_all(nvrtc):
        environment = os.environ | {"LD_LIBRARY_PATH": SIMULATOR, "WARMFUSE_SIMULATOR_NVRTC": nvrtc}
        command = [ROOT / "build/bin/cuda_tests", "--gtest_filter=Sm/*/90"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    with ThreadPoolExecutor() as pool:
        for output in pool.map(compile_all, NVRTC.values()):
            assert "[  PASSED  ] 1 test." in output, output
