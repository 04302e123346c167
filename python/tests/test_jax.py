"""JAX kernels, on the CPU and on its 8 host devices."""

import json

import pytest
from libraries import needs

pytestmark = needs("jax")


@pytest.fixture
def shard_map(bench):
    return lambda name: f"{bench.root / 'examples' / 'jax_shard_map.py'}:{name}"


def test_the_example_passes_with_gradients_from_vjp(bench):
    report = bench.fuzz(
        bench.root / "examples" / "jax_attention.py:attention", cases=32, backward="true"
    ).passed()
    assert report["error_over_bound"]["dq"] > 0


def test_a_built_in_adapter_passes(bench):
    assert bench.fuzz("jax-xla", cases=32, bias="none,normal").passed()["cases"] > 16


def test_a_setting_above_the_imports_is_in_place_when_jax_loads(bench):
    source = """
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        import attncheck, jax
        @attncheck.attention("jax", device="cpu")
        def f(q, k, v):
            assert jax.config.jax_enable_x64
            return v
    """
    assert bench.replay(bench.write(source, prelude=""), kv_len=1).passed()["cases"] == 1


def test_wrong_gradients_are_caught_and_their_script_shows_them(bench):
    source = """
        import attncheck, jax
        @attncheck.attention("jax", device="cpu", dtypes="fp32", layout="bshd", backward=True)
        @jax.jit
        def f(q, k, v):
            return jax.nn.dot_product_attention(q, k, jax.lax.stop_gradient(v))
    """
    finding = bench.replay(bench.write(source, prelude=""), dtype="fp32", head_dim=2, backward=True).finding
    script = bench.run_script_of(finding)
    assert (finding["pass"], script.code, script.text[:3]) == ("backward", 1, "dv["), script.text


def test_without_padding_126_tokens_do_not_fit_8_devices(bench, shard_map):
    run = bench.command("gate", shard_map("unpadded"), "--fail-fast", "--no-shrink", "--where=q_len=126")
    assert run.finding["kind"] == "error"
    assert "126" in run.finding["diagnosis"]


def test_the_leak_is_found_and_explained(bench, shard_map):
    finding = bench.fuzz(shard_map("leaky"), "--fail-fast", cases=200, mesh="2..8").finding
    assert "with score 0 and value 0, as if the padding to the mesh were not masked" in finding["diagnosis"]
    script = bench.run_script_of(finding)
    assert (script.code, script.text[:4]) == (1, "out["), script.text


def test_the_correct_version_passes(bench, shard_map):
    run = bench.command(
        "gate", shard_map("correct"), "--cases=96", "--where=q_len=1..126", "--where=mesh=2..8"
    )
    assert run.passed()["coverage"]["features"]["judged"]["mesh"] > 64


@pytest.mark.soak
def test_pallas_in_its_interpreter_needs_the_rounded_delta(bench):
    source = """
        from jax.experimental.pallas.ops.gpu.attention import mha

        @attncheck.attention("jax", layout="bshd", backward=True, precision={})
        def f(q, k, v):
            return mha(q, k, v, None, sm_scale=q.shape[3] ** -0.5, interpret=True)
    """
    # XLA would otherwise skip the roundings that a GPU makes.
    bench.environment["XLA_FLAGS"] = "--xla_allow_excess_precision=false"
    case = {"dtype": "bf16", "batch": 10, "q_len": 16, "head_dim": 9, "values": "peaked", "seed": 2}
    (bench.folder / "case.json").write_text(json.dumps({**case, "backward": True, "layout": "bshd"}))
    for precision, code in [("()", 1), ("'delta'", 0)]:
        run = bench.command("replay", bench.write(source.format(precision)), "case.json", "--no-shrink")
        assert (run.code, "dq[" in run.text) == (code, code == 1), run.text


def test_a_worker_tells_xla_to_start_no_thread_for_each_core(bench):
    source = """
        import jax, pathlib
        @attncheck.attention("jax", device="cpu")
        def f(q, k, v):
            names = [(task / "comm").read_text() for task in pathlib.Path("/proc/self/task").iterdir()]
            pathlib.Path("threads").write_text(str(sum("XLAEigen" in name for name in names)))
            return v
    """
    bench.environment["JAX_NUM_CPU_DEVICES"] = "1"
    bench.replay(bench.write(source), q_len=1).passed()
    assert (bench.folder / "threads").read_text() == "1"
