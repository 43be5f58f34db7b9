"""Which libcudart each vendor's plugin picks. A new process has none loaded."""

import json
import shutil
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, json, sys
from gpuhal_ixml import cudart as ixml
from gpuhal_nvml import cudart as nvml
sys.path.insert(0, sys.argv[1])
for path in sys.argv[2:]:
    ctypes.CDLL(path)
print(json.dumps([list(nvml.libraries()), list(ixml.libraries())]))
"""


@pytest.fixture
def search(tmp_path, cudart):
    def search(files, loaded=(), **variables):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(cudart.path, tmp_path / name)
        env = {name: value.replace("@", f"{tmp_path}/") for name, value in variables.items()}
        command = [
            sys.executable,
            "-c",
            PROGRAM,
            tmp_path / "site",
            *map(tmp_path.joinpath, loaded),
        ]
        output = subprocess.check_output(command, env=env, cwd=tmp_path, timeout=120)
        here = f"{tmp_path}/"
        return [
            [path.removeprefix(here) for path in paths if path.startswith(here)]
            for paths in json.loads(output)
        ]

    return search


def test_loaded_then_wheels_then_toolkits_and_newest_first(search):
    order = [
        "bundled/libcudart-9335f6a2.so.12",
        "site/nvidia/cu13/lib/libcudart.so.13",
        "site/nvidia/cuda_runtime/lib/libcudart.so.12",
        "toolkit/lib64/libcudart.so.11.0",
        "toolkit/lib64/libcudart.so.9.2",
        "elsewhere/libcudart.so",
    ]
    others = ["toolkit/lib64/libcudart_static.a", "elsewhere/libixml.so", "libcudart.so.13"]
    variables = {"CUDA_HOME": "@toolkit", "LD_LIBRARY_PATH": ".::@elsewhere:@toolkit/lib64"}
    assert search(order + others, order[:1], **variables) == [order, []]


def test_corex_and_nvidia_are_told_apart_wherever_they_are_found(search, tmp_path):
    nvidia, corex = "cuda/lib64/libcudart.so.12", "corex-4.2.0/lib64/libcudart.so.10.2"
    renamed = "sdk/lib/libcudart.so.10.2"
    (tmp_path / "cuda-in-name-only").symlink_to("corex-4.2.0")
    variables = {"CUDA_HOME": "@cuda-in-name-only", "COREX_HOME": "@sdk"}
    files = [nvidia, corex, renamed, "sdk/lib/libixthunk.so"]
    assert search(files, [nvidia, corex], **variables) == [[nvidia], [corex, renamed]]


def test_a_variable_names_the_only_one(search):
    loaded = ["cuda/libcudart.so.12", "corex/lib/libcudart.so"]
    variables = {"GPUHAL_NVML_CUDART": "@a.so", "GPUHAL_IXML_CUDART": "@b.so"}
    assert search(loaded, loaded, **variables) == [["a.so"], ["b.so"]]
