"""A GPU kernel that names no device, on a machine without a GPU: that is no finding, and no pass."""

import json

import pytest
from libraries import needs

IN_TORCH = """
    import torch

    @attncheck.attention({})
    def f(q, k, v):
        {}
        return ((q.double() @ k.double().mT / q.shape[3] ** 0.5).softmax(-1) @ v.double()).to(q.dtype)
"""


@pytest.fixture(autouse=True)
def hide_gpus(bench):
    bench.environment["CUDA_VISIBLE_DEVICES"] = ""


def assert_no_gpu(run):
    assert (run.code, "no GPU" in run.text, "FAIL" in run.text) == (3, True, False), run.text


@needs("triton")
@pytest.mark.parametrize("command", ["gate", "tune"])
def test_the_triton_example(bench, command):
    assert_no_gpu(bench.command(command, bench.root / "examples" / "triton_attention.py:attention"))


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
