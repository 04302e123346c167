"""A kernel that names no device, without a GPU. If it needs one, or one was lost, it does not pass."""

import json

import pytest
from libraries import needs

from attncheck._frameworks.expected_gpu import sign_of_gpu

IN_TORCH = """
    import torch

    @attncheck.attention({})
    def f(q, k, v):
        {}
        return ((q.double() @ k.double().mT / q.shape[3] ** 0.5).softmax(-1) @ v.double()).to(q.dtype)
"""


@pytest.fixture(autouse=True)
def hide_gpus(bench):
    bench.environment["ATTNCHECK_DEVICE"] = "cpu"


def assert_no_gpu(run):
    assert (run.code, "no GPU" in run.text, "FAIL" in run.text) == (3, True, False), run.text


@needs("triton")
@pytest.mark.parametrize("command", ["gate", "tune"])
def test_the_triton_example(bench, command):
    run = bench.command(command, bench.root / "examples" / "triton_attention.py:attention")
    assert_no_gpu(run)
    assert "TRITON_INTERPRET=1" in run.text


@needs("torch")
@pytest.mark.parametrize(
    "line",
    [
        "assert q.is_cuda",
        "if q.shape[2] > 16: q.cuda()",
        "torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)",
    ],
)
def test_a_pytorch_kernel(bench, line):
    run = bench.judge(IN_TORCH.format("", line))
    assert_no_gpu(run)
    assert line in run.text
    assert (run.report["findings"], run.report["exit_code"]) == ([], 3)


@needs("torch")
def test_a_rank(bench):
    source = """
        @attncheck.attention(sharding="contiguous", meshes=[2])
        def f(q, k, v, *, group):
            return q.cuda()
    """
    assert_no_gpu(bench.judge(source))


@needs("jax")
def test_a_pallas_kernel(bench):
    source = """
        import jax
        from jax.experimental import pallas

        def copy(source, target):
            target[...] = source[...]

        @attncheck.attention("jax")
        def f(q, k, v):
            return pallas.pallas_call(copy, jax.ShapeDtypeStruct(q.shape, q.dtype))(q)
    """
    assert_no_gpu(bench.judge(source))


@needs("torch")
@pytest.mark.parametrize(("arguments", "line"), [("device='cpu'", "q.cuda()"), ("", "assert q.shape[2] < 2")])
def test_a_cpu_kernel_and_any_other_error_stay_findings(bench, arguments, line):
    assert bench.catch(IN_TORCH.format(arguments, line))["kind"] == "error"


@needs("torch")
def test_earlier_findings_are_kept(bench):
    kernel = bench.write(IN_TORCH.format("", "v = v.cuda() if q.shape[2] == 9 else -v"))
    for name, length in (("first.json", 1), ("second.json", 9)):
        case = {"dtype": "bf16", "q_len": length, "head_dim": 8, "seed": 1}
        (bench.folder / name).write_text(json.dumps(case))
    run = bench.command("replay", kernel, "first.json", "second.json")
    assert run.finding["kind"] == "wrong-values"
    assert run.report["stopped_because"].startswith("no GPU")


RIGHT_ANYWHERE = {
    "torch": IN_TORCH.format("", ""),
    "jax": '@attncheck.attention("jax")\ndef f(q, k, v): return v',
    "rank": '@attncheck.attention(sharding="contiguous", meshes=[1])\ndef f(q, k, v, *, group): return v',
}


@pytest.mark.parametrize(
    ("kernel", "lost", "phrase"),
    [
        pytest.param("torch", {"CUDA_VISIBLE_DEVICES": "GPU-0bad"}, "names one", marks=needs("torch")),
        pytest.param("rank", {"ATTNCHECK_DEVICE": "cuda"}, "ATTNCHECK_DEVICE is cuda", marks=needs("torch")),
        pytest.param("jax", {"SLURM_JOB_GPUS": "3"}, "ATTNCHECK_DEVICE=cpu", marks=needs("jax")),
    ],
)
def test_a_runner_that_lost_its_gpu_does_not_pass_on_its_cpu(bench, kernel, lost, phrase):
    bench.environment |= {"ATTNCHECK_DEVICE": "", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "", **lost}
    run = bench.replay(bench.write(RIGHT_ANYWHERE[kernel]), q_len=1)
    assert_no_gpu(run)
    assert phrase in run.text


@needs("jax")
def test_the_cpu_can_be_chosen_beside_a_gpu(bench):
    bench.environment["CUDA_VISIBLE_DEVICES"] = "0"
    assert bench.replay(bench.write(RIGHT_ANYWHERE["jax"]), q_len=1).passed()["device"] == "CPU"


@pytest.mark.parametrize(
    ("files", "is_sign"),
    [
        ({"dev/nvidiactl": ""}, True),
        ({"sys/bus/pci/devices/0/vendor": "0x10de", "sys/bus/pci/devices/0/class": "0x030200"}, True),
        ({"sys/bus/pci/devices/0/vendor": "0x10de", "sys/bus/pci/devices/0/class": "0x020000"}, False),
        ({}, False),
    ],
)
def test_signs_of_a_gpu(bench, monkeypatch, files, is_sign):
    monkeypatch.setattr("os.environ", {"NVIDIA_VISIBLE_DEVICES": "all"})
    monkeypatch.setattr("attncheck._frameworks.expected_gpu.is_installed", lambda: False)
    for name, text in files.items():
        bench.write(text, name, "")
    assert bool(sign_of_gpu(bench.folder)) == is_sign
