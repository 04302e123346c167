"""bench and tune on kernels in Python."""

import json

import pytest

THREE_TILES = """
    import torch

    @attncheck.attention(device="cpu", head_dims=[16], configs={"usual": 16, "wide": 32, "ragged": 24})
    def f(q, k, v, *, scale, config):
        keys = k.shape[2] if config != 24 else max(1, k.shape[2] // 24 * 24)
        wide_k, wide_v = k[:, :, :keys].float(), v[:, :, :keys].float()
        parts = [(scale * part @ wide_k.mT).softmax(-1) @ wide_v for part in q.float().split(config, 2)]
        return torch.cat(parts, 2).to(q.dtype)
"""


def dropped(run):
    return {config["name"]: config["dropped"] for config in run.report["configs"]}


def test_tune_drops_a_wrong_configuration_of_a_pytorch_kernel_and_compares_the_rest(bench):
    pytest.importorskip("torch")
    (bench.folder / "case.json").write_text(
        json.dumps({"dtype": "bf16", "q_len": 96, "head_dim": 16, "seed": 1})
    )
    run = bench.command("tune", bench.write(THREE_TILES), "--case", "case.json", "--cases", 30, "--rounds", 3)
    assert (run.code, dropped(run)) == (1, {"usual": False, "wide": False, "ragged": True}), run.text
    assert [mean["name"] for mean in run.report["means"] if "speedup" in mean] == ["wide"]


def test_tune_compares_the_triton_example(bench, has_gpu):
    if not has_gpu:
        pytest.skip("no GPU")
    kernel = bench.root / "examples" / "triton_attention.py:attention"
    run = bench.command("tune", kernel, "--cases", 128, "--rounds", 3, "--time", "60s")
    assert (run.code, list(dropped(run).values())) == (0, [False] * 3), run.text
