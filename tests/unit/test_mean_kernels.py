import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import kernel_checks
from decentsgd.algorithms.mean import kernels
from decentsgd.codecs.hadamard import SPACING


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("bits", SPACING)
def test_the_cpus_kernels_are_built_and_do_what_plain_torch_does(bits):
    compiled = kernels.for_slice(torch.zeros(1))
    assert compiled is not None, "install the package again, which compiles them"
    kernel_checks.check_code(compiled, "cpu", bits, torch.float32)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("mode", ["interpret", "build"])
def test_without_a_gpu_tritons_kernels_do_what_plain_torch_does_and_compile(mode, tmp_path):
    settings = {"TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, kernel_checks.__file__, mode]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.cuda
@pytest.mark.parametrize(("bits", "dtype"), [(2, torch.float32), (3, torch.bfloat16), (8, torch.float32)])
def test_on_a_gpu_they_do_what_plain_torch_does_on_the_cpu(bits, dtype):
    fused = kernels.for_slice(torch.zeros(1, device="cuda", dtype=dtype))
    assert fused is not None
    kernel_checks.check_code(fused, "cuda", bits, dtype)
    kernel_checks.check_outer_step(fused, "cuda")
