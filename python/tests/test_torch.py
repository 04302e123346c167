"""PyTorch kernels on the CPU. Each run imports PyTorch anew, so a test asks several things of one."""

import pytest
from libraries import needs

pytestmark = needs("torch")

PRELUDE = """\
import attncheck, torch
def attend(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double()).to(q.dtype)
"""


def test_the_readmes_kernel_passes_and_its_variation_gives_the_finding_shown(bench):
    readme = (bench.root / "README.md").read_text()
    source = readme.split("```python\n")[1].split("```")[0]
    bench.write(source, "mine.py", prelude="")
    assert bench.command("gate", "mine.py:mine", "--cases", 100).passed()["error_over_bound"]["dq"] > 0
    bench.write(source.replace("triu(1)", "triu(2)"), "mine.py", prelude="")
    diagnosis = bench.command("gate", "mine.py:mine", "--cases", 100, "--fail-fast").finding["diagnosis"]
    assert readme.split("`triu(2)`")[1].split('"')[1] in diagnosis


def test_the_sdpa_example_passes(bench, has_gpu):
    if has_gpu:
        pytest.skip("on a GPU it meets PyTorch's own bugs")
    run = bench.command("gate", bench.root / "examples" / "sdpa.py:mine", "--cases", 100)
    assert min(run.passed()["error_over_bound"][name] for name in ("out", "dq", "dk", "dv")) > 0


def test_the_pytest_example_passes(bench):
    run = bench.python(
        "-m", "pytest", "-p", "no:cacheprovider", bench.root / "examples" / "test_in_pytest.py"
    )
    assert (run.code, "2 passed" in run.text) == (0, True), run.text


def test_a_built_in_adapter_passes_on_views_masks_and_biases(bench):
    judged = bench.fuzz("torch-math", cases=200).passed()["coverage"]["features"]["judged"]
    assert all(judged[feature] > 0 for feature in ("strided", "mask", "bias", "gqa", "backward"))


def test_the_paths_with_and_without_gradients_are_both_judged(bench):
    source = """
        @attncheck.attention(device="cpu", backward=True, strided=True)
        def f(q, k, v):
            return attend(q, k.detach(), v) if q.requires_grad else attend(q, k, v).flip(3)
    """
    kernel = bench.write(source, prelude=PRELUDE)
    assert bench.replay(kernel, "--no-shrink", head_dim=2).finding["pass"] == "forward"
    finding = bench.replay(kernel, q_len=2, head_dim=1, backward=True).finding
    script = bench.run_script_of(finding)
    assert (finding["pass"], script.code, script.text[:3]) == ("backward", 1, "dk["), script.text


def test_taking_gradients_imports_no_sympy(bench):
    # That would cost each new worker seconds.
    source = """
        import sys
        @attncheck.attention(device="cpu", dtypes=["fp32"], backward=True)
        def f(q, k, v):
            assert "sympy" not in sys.modules
            return attend(q, k, v)
    """
    bench.fuzz(bench.write(source, prelude=PRELUDE), "--no-shrink", cases=4, backward="true").passed()


def test_results_on_another_device_of_another_framework_or_without_a_graph(bench):
    source = """
        @attncheck.attention(device="cpu", backward=True)
        def f(q, k, v):
            out = attend(q, k, v).detach()
            return out if q.requires_grad else out.to("meta") if q.shape[3] == 1 else out.float().numpy()
    """
    run = bench.fuzz(bench.write(source, prelude=PRELUDE), "--no-shrink", cases=20, head_dim="1,2")
    assert "leave it on the device of the inputs" in run.text
    assert "return a tensor of the declared framework, 'torch'" in run.text
    assert "autograd cannot get from the result to q, k and v" in run.text


def test_past_its_recompile_limit_a_kernel_is_still_judged_as_compiled(bench):
    # Only the uncompiled code is right, so a silent fall-back would pass.
    source = """
        torch._dynamo.config.accumulated_recompile_limit = 2
        @torch.compile(backend="eager", dynamic=False)
        def compiled(x):
            return -x if torch.compiler.is_compiling() else x
        @attncheck.attention(device="cpu")
        def f(q, k, v):
            return compiled(attend(q, k, v))
    """
    run = bench.fuzz(bench.write(source, prelude=PRELUDE), "--no-shrink", cases=8, values="offset")
    assert (run.report["passed"], run.report["failed"], run.finding["kind"]) == (0, 8, "wrong-values")


def test_rope_in_pytorch_is_bit_for_bit(bench):
    source = """
        @attncheck.rope(device="cpu", strided=True)
        def f(x, cos, sin):
            a, b = x.unflatten(2, (cos.shape[1], -1)).transpose(1, 2).chunk(2, 3)
            halves = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
            return torch.cat(halves, 3).transpose(1, 2).flatten(2)
    """
    assert bench.fuzz(bench.write(source, prelude=PRELUDE), cases=100).passed()["cases"] == 100


@pytest.mark.soak
def test_a_module_declares_by_its_forward(bench):
    source = """
        class Layer(torch.nn.Module):
            def forward(self, q, k, v, causal=False):
                return attend(q, k, v)

        f = attncheck.attention(device="cpu")(Layer())
        compiled = attncheck.attention(device="cpu")(torch.compile(Layer()))
        assert compiled.declaration.parameters == f.declaration.parameters
    """
    finding = bench.fuzz(f"{bench.write(source, prelude=PRELUDE)}:f", "--fail-fast").finding
    assert (finding["kind"], finding["case"]["causal"]) == ("wrong-values", True)


def test_the_triton_example_passes(bench, has_gpu):
    if not has_gpu:
        pytest.skip("no GPU")
    kernel = bench.root / "examples" / "triton_attention.py:attention"
    assert bench.command("fuzz", kernel, "--seed", 1, "--cases", 256).passed()["cases"] > 200


@pytest.mark.soak
def test_compiled_flex_attention_passes(bench):
    assert bench.fuzz("torch-flex", cases=12, head_dim=16).passed()["cases"] > 0
