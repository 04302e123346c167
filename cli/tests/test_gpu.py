"""The CUDA kernels. Without a GPU these are skipped."""

import runpy
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.usefixtures("gpu")

CUDA_FAULTS = [
    "head-dim-cap",
    "missing-barrier",
    "read-past-end",
    "offset-32-bit",
    "grid-limit",
    "wrong-stream",
]
# The pages behind the window then hold NaN.
FREED_PAGES = (
    "kv_storage=paged",
    "unused_keys=nan",
    "window_left=0..200",
    "causal_align=per-sequence",
    "kv_len=300..",
)


def needs_hopper(attncheck):
    run = attncheck("fuzz", "cuda-hopper", "--cases", 0)
    if "refuses this machine" in run.err:
        pytest.skip(run.err.strip())


def test_the_gate_passes_with_many_cases_on_the_hopper_path(attncheck):
    needs_hopper(attncheck)
    run = attncheck.reported("gate", "cuda")
    assert run.code == 0, run.out
    assert run.report["passed"] >= 5000
    assert run.report["paths"]["cuda-hopper"]["forward"] >= 1000
    assert run.report["paths"]["cuda-hopper"]["forward_on_mesh"] >= 250
    assert run.report["paths"]["cuda-hopper-decode"]["forward"] >= 100


def where(*conditions):
    return [word for condition in conditions for word in ("--where", condition)]


def plain_cases(*conditions):
    """Options that keep to the features of the plain form."""
    off = [f"{feature}=none" for feature in ("segments", "mask", "bias", "alibi", "softcap", "sinks")]
    dense = ["q_storage=dense", "kv_storage=dense", "kv_dtype=plain", "q_lens=none", "new_keys=false"]
    return where("mesh=1", "dtype!=fp32", "dlse=false", *off, *dense, *conditions)


@pytest.mark.parametrize("keys", ["1..512", "513.."])
def test_decode_passes_over_one_split_and_many(attncheck, keys):
    needs_hopper(attncheck)
    options = plain_cases("q_len=1..8", f"kv_len={keys}", "head_dim=1..256", "v_head_dim=1..256")
    run = attncheck.reported("fuzz", "cuda", "--seed", 1, "--cases", 1000, *options)
    assert run.code == 0, run.out
    assert run.report["paths"]["cuda-hopper-decode"]["forward"] >= 700


def test_decode_passes_on_even_batches_whose_keys_it_leaves_whole(attncheck):
    """These fill 132 multiprocessors with one block each, or with two."""
    needs_hopper(attncheck)
    sizes = where("batch=16,31,32", "heads=8,32", "kv_heads=8", "q_len=1..4", "kv_len=513..900")
    plain = where("mesh=1", *(f"{name}=none" for name in ("kv_lens", "segments", "mask", "bias", "alibi")))
    run = attncheck.reported(
        "fuzz", "cuda-hopper", "--seed", 1, "--cases", 40, *sizes, *plain, *where("backward=false")
    )
    assert run.code == 0, run.out
    assert run.report["paths"]["cuda-hopper-decode"]["forward"] >= 20


@pytest.mark.parametrize("kernel", ["cuda-hopper-serving", "cuda-hopper-serving-invariant"])
@pytest.mark.parametrize(
    ("conditions", "path"),
    [
        (("kv_storage=paged", "q_len=1..8"), "decode"),
        (("kv_dtype=e4m3",), "decode"),
        (("kv_storage=paged,packed", "kv_dtype=plain", "q_len=65.."), "prefill"),
        ((*FREED_PAGES, "q_len=1..8"), "decode"),
        ((*FREED_PAGES, "kv_dtype=plain", "q_len=65.."), "prefill"),
    ],
)
def test_serving_calls_pass(attncheck, kernel, conditions, path):
    needs_hopper(attncheck)
    run = attncheck.reported("fuzz", kernel, "--seed", 1, "--cases", 500, *where(*conditions))
    assert run.code == 0, run.out
    assert run.report["paths"][f"cuda-hopper-{path}"]["forward"] >= 300


def on_torch(attncheck, name):
    plugin = runpy.run_path(attncheck.root / "benchmarks" / "plugin.py")["Plugin"]
    return plugin(attncheck.path.parent / "plugins" / "cuda.so", name)


@pytest.mark.parametrize(("tokens", "dim"), [(1, 128), (4, 64), (8, 192), (3, 256)])
def test_invariant_decode_gives_a_sequence_the_same_bits_alone_and_in_a_batch(attncheck, tokens, dim):
    needs_hopper(attncheck)
    torch = pytest.importorskip("torch")
    kernel = on_torch(attncheck, "cuda-hopper-invariant")

    def decode(q, k, v, **fields):
        out, lse = torch.full_like(q, torch.nan), torch.empty(q.shape[:3], device="cuda")
        forward, _ = kernel.attention(q=q, k=k, v=v, out=out, lse=lse, scale=dim**-0.5, **fields)
        forward()
        return torch.cat([out.float(), lse[..., None]], dim=3)

    lengths = [1, 100, 512, 513, 1025, 3000, 9000, 40000]
    q = torch.randn(len(lengths), 8, tokens, dim, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, len(lengths), 2, max(lengths), dim, dtype=torch.bfloat16, device="cuda")
    together = decode(q, k, v, kv_lens=torch.tensor(lengths, dtype=torch.int32, device="cuda"))
    for n, length in enumerate(lengths):
        alone = decode(q[n, None], k[n, None, :, :length], v[n, None, :, :length])
        assert torch.equal(alone[0], together[n]), length


def test_the_invariant_kernel_gives_a_sequence_the_same_gradients_alone_and_in_a_batch(attncheck):
    needs_hopper(attncheck)
    torch = pytest.importorskip("torch")
    kernel = on_torch(attncheck, "cuda-hopper-invariant")

    def train(q, k, v, d_out):
        results = {name: torch.full_like(q, torch.nan) for name in ("out", "dq", "dk", "dv")}
        lse = torch.empty(q.shape[:3], device="cuda")
        for run_pass in kernel.attention(q=q, k=k, v=v, d_out=d_out, lse=lse, scale=0.1, causal=1, **results):
            run_pass()
        return torch.stack(list(results.values()))

    inputs = torch.randn(4, 16, 4, 2048, 128, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(train(*inputs[:, :1]), train(*inputs)[:, :1])


def test_the_fused_pass_keeps_the_padding_of_the_keys_out_of_dq(attncheck):
    """dP equals delta at each real key. At a padding key it is 0, and -delta overflows FP16."""
    needs_hopper(attncheck)
    torch = pytest.importorskip("torch")
    values = {"q": 1, "k": -1, "v": 4, "d_out": 256} | dict.fromkeys(("out", "dq", "dk", "dv"), torch.nan)
    tensors = {
        name: torch.full((4, 16, 513, 128), value, dtype=torch.float16, device="cuda")
        for name, value in values.items()
    }
    lse = torch.empty(4, 16, 513, device="cuda")
    for run_pass in on_torch(attncheck, "cuda").attention(**tensors, lse=lse, scale=0.1):
        run_pass()
    assert tensors["dq"].isfinite().all()


def test_the_fused_backward_pass_serves_large_cases(attncheck):
    needs_hopper(attncheck)
    options = plain_cases(
        "backward=true",
        "q_len=512..700",
        "kv_len=512..700",
        "batch=5..6",
        "heads=10..20",
        "kv_heads=10..12",
        "head_dim=1..128",
        "v_head_dim=1..128",
    )
    run = attncheck.reported("fuzz", "cuda", "--seed", 1, "--cases", 20, *options)
    assert run.code == 0, run.out
    assert run.report["paths"]["cuda-hopper-fused"]["backward"] >= 12


@pytest.mark.parametrize(
    "kernel",
    [
        "cuda-portable",
        "cuda-append",
        "cuda-mla",
        "cuda-hopper",
        "cuda-hopper-invariant",
        "cuda-hopper-serving",
        "cuda-hopper-serving-invariant",
        "variant:cuda-simple",
    ],
)
def test_each_kernel_passes_alone(attncheck, kernel):
    if kernel.startswith("cuda-hopper"):
        needs_hopper(attncheck)
    run = attncheck.reported("gate", kernel, "--cases", 3000)
    assert run.code == 0, run.out
    assert run.report["unsupported"] <= run.report["cases"] // 20
    if kernel == "cuda-hopper":  # its configuration "fused" takes that pass at small sizes too
        assert run.report["paths"]["cuda-hopper-fused"]["backward"] >= 10


@pytest.mark.parametrize("folder", ["examples/ltx2", "fuzz/regressions"])
def test_saved_cases_pass(attncheck, folder):
    run = attncheck.reported("replay", "cuda", attncheck.root / folder)
    assert (run.code, run.report["passed"]) == (0, len(list((attncheck.root / folder).glob("*.json")))), (
        run.out
    )


@pytest.mark.parametrize("fault", CUDA_FAULTS)
def test_the_gate_catches(attncheck, fault):
    assert attncheck("gate", f"fault:cuda-{fault}", "--fail-fast", "--no-shrink").code == 1


def test_the_capped_launch_fails_its_regressions_and_shrinks_to_33(attncheck):
    cases = sorted((attncheck.root / "fuzz" / "regressions").glob("head-dim-cap*"))
    report = attncheck.reported("replay", "fault:cuda-head-dim-cap", *cases).report
    assert [finding["case"]["head_dim"] for finding in report["findings"]] == [33] * len(cases)


def memcheck(attncheck, kernel, cases):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    tool = ["compute-sanitizer", "--tool", "memcheck", "--target-processes", "all"]
    run = [
        attncheck.path,
        "fuzz",
        kernel,
        "--seed",
        "1",
        "--cases",
        str(cases),
        "--jobs",
        "8",
        "--timeout",
        "5m",
    ]
    options = ["--exact-allocations", "--fail-fast", "--no-shrink"]
    return subprocess.run([*tool, *run, *options], capture_output=True, text=True, timeout=1200, check=False)


def test_memcheck_is_clean(attncheck):
    done = memcheck(attncheck, "cuda", 400)
    assert done.returncode == 0, done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def test_memcheck_flags_a_planted_over_read(attncheck):
    assert "Invalid __global__ read" in memcheck(attncheck, "fault:cuda-read-past-end", 50).stdout
