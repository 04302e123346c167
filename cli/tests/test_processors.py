"""The command on older and newer CPUs than the one it was built for."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86-64's levels")


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-user is not installed")
@pytest.mark.parametrize(
    ("cpu", "code"), [("qemu64", 3), ("IvyBridge", 3), ("Haswell,-fma", 3), ("Haswell", 0)]
)
def test_a_cpu_without_avx2_is_refused_and_one_with_it_is_enough(attncheck, cpu, code):
    case = attncheck.case(q_len=70, backward=True)
    command = ["qemu-x86_64", "-cpu", cpu, attncheck.path, "export", case, "-o", attncheck.folder / "out"]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == code, run.stderr
    assert ("this CPU lacks AVX2" in run.stderr) == (code != 0)


@pytest.mark.skipif("avx512dq" not in Path("/proc/cpuinfo").read_text(), reason="this CPU has no AVX-512")
def test_avx512_changes_no_input_and_the_reference_only_by_rounding(attncheck, monkeypatch):
    case = attncheck.case(
        heads=2, q_len=203, kv_len=601, head_dim=139, v_head_dim=45, causal=True, backward=True
    )
    assert attncheck("export", case, "-o", "wide").code == 0
    monkeypatch.setenv("ATTNCHECK_AVX512", "0")
    assert attncheck("export", case, "-o", "narrow").code == 0
    wide, narrow = (dict(deserialize((attncheck.folder / name).read_bytes())) for name in ("wide", "narrow"))
    assert {"q", "dq_bound"} < wide.keys() == narrow.keys()
    for name, tensor in wide.items():
        if tensor["dtype"] == "F64":
            got, wanted = np.frombuffer(tensor["data"]), np.frombuffer(narrow[name]["data"])
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-12, err_msg=name)
        else:
            assert tensor == narrow[name], name
