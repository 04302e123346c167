"""`gate` judges a kernel as its caller has set it up, or says why it cannot."""

import pytest
from libraries import needs

OPS = """
    import contextvars, ctypes, dataclasses, logging, threading
    SIGN, DYNAMIC, TABLE = 1, 1, {"sign": 1, "exp": np.exp}
    context, lock, log = contextvars.ContextVar("sign", default=1), threading.Lock(), logging.getLogger("ops")
    library, plans, fast = None, {}, True

    @dataclasses.dataclass
    class Settings:
        sign: int = 1
        def scale(self): return 1
    settings = Settings()

    def helper(x, sign=1):
        global library
        with lock:
            library = library or threading.Lock()
            plans[x.shape, x.dtype] = threading.Lock()
        return sign * x
"""
KERNEL = """
    import ops
    from ops import helper
    LOCAL = 1
    @declare()
    def f(q, k, v):
        import lazy
        signs = [LOCAL, ops.SIGN, ops.TABLE["sign"], ops.settings.sign, ops.settings.scale(), lazy.SIGN]
        signs += [ops.context.get(), getattr(ops, "dynamic".upper()), getattr(f, "sign", 1)]
        signs += [1 if hasattr(ops, "fast") else -1]
        ops.log.debug("called")
        return helper(attend(q, k, v)) * int(np.amin([*signs, int(os.environ.get("SIGN", 1))]))
"""
TESTS = """
    import pytest, threading, unittest.mock
    import kernel, lazy, ops, plain_numpy

    def negated(x):
        assert x.size
        return -x

    CHANGES = [
        lambda patch: patch.setattr(kernel, "LOCAL", -1),
        lambda patch: patch.setattr(kernel, "helper", negated),
        lambda patch: patch.setattr(kernel.f, "function", lambda q, k, v: -v),
        lambda patch: patch.setattr(kernel.f, "sign", -1, raising=False),
        lambda patch: patch.setattr(ops, "SIGN", -1),
        lambda patch: patch.setattr(ops, "DYNAMIC", -1),
        lambda patch: patch.delattr(ops, "fast"),
        lambda patch: patch.setitem(ops.TABLE, "sign", -1),
        lambda patch: patch.setattr(ops.settings, "sign", -1),
        lambda patch: patch.setattr(ops.Settings, "scale", lambda self: -1),
        lambda patch: patch.setattr(ops.helper, "__defaults__", (-1,)),
        lambda patch: ops.context.set(-1),
        lambda patch: patch.setattr(lazy, "SIGN", -1),
        lambda patch: patch.setattr(np, "amin", lambda signs: 2),
        lambda patch: patch.setenv("SIGN", "-1"),
        lambda patch: patch.setattr(kernel, "helper", unittest.mock.Mock(side_effect=negated)),
    ]

    def replay():
        return attncheck.replay(kernel.f, "case.json", jobs=1, no_shrink=True)

    @pytest.mark.parametrize("change", CHANGES[SOME])
    def test_a_change_is_judged(change, monkeypatch):
        def run():
            change(monkeypatch)
            with pytest.raises(AssertionError, match="wrong-values"):
                replay()
        ops.contextvars.copy_context().run(run)

    def test_an_unchanged_kernel_keeps_its_name():
        assert replay()["kernel"] == f"{kernel.__file__}:f"

    def test_what_cannot_be_carried_is_refused(monkeypatch):
        lock = threading.Lock()
        monkeypatch.setattr(kernel, "helper", lambda x: lock and x)
        with pytest.raises(ValueError, match="kernel.helper is not as a fresh import leaves it"):
            replay()

    def test_what_the_kernel_made_on_first_use_is_made_again():
        kernel.f(*[np.ones((1, 1, 1, 1), "f")] * 3)
        assert replay()["passed"] == 1
"""
CASE = '{"q_len": 1, "head_dim": 4}'


@pytest.mark.parametrize(
    ("some", "passed"), [("slice(0, 2)", 5), pytest.param("slice(2, None)", 17, marks=pytest.mark.soak)]
)
def test_changes_in_pytest(bench, some, passed):
    for name, source in (("ops.py", OPS), ("kernel.py", KERNEL), ("lazy.py", "SIGN = 1")):
        bench.write(source, name)
    bench.write(CASE, "case.json", "")
    bench.environment["TMPDIR"] = str(bench.folder)
    run = bench.python(
        "-m", "pytest", "-p", "no:xdist", bench.write(TESTS.replace("SOME", some), "test_it.py")
    )
    assert (run.code, f"{passed} passed" in run.text) == (0, True), run.text


def test_many_changes_at_once_are_named_and_reach_the_findings_script(bench):
    for name, source in (("ops.py", OPS), ("kernel.py", KERNEL), ("lazy.py", "SIGN = 1")):
        bench.write(source, name)
    bench.write(TESTS.replace("SOME", "slice(0)"), "changes.py")
    bench.write(CASE, "case.json", "")
    source = """
        import pytest, changes, kernel
        for change in changes.CHANGES[3:14]:
            change(pytest.MonkeyPatch())
        attncheck.replay(kernel.f, "case.json", jobs=1, report="report")
    """
    bench.environment["TMPDIR"] = str(bench.folder)
    run = bench.python(bench.write(source, "main.py"))
    names = "Settings.scale, Settings.sign, f.sign, helper.__defaults__, lazy.SIGN, numpy.amin, ops.DYNAMIC"
    assert f"As set in this process: {names}, ops.SIGN, ops.TABLE, ops.fast, sign\n" in run.text, run.text
    assert bench.python(run.folder / run.finding["script"]).text.startswith("out[")


@needs("torch")
@pytest.mark.parametrize("as_text", [False, True])
def test_pytorchs_switches(bench, as_text):
    source = """
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        @attncheck.attention(device="cpu")
        def f(q, k, v):
            assert not torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.matmul.allow_tf32
            assert torch.is_autocast_enabled("cpu") and torch.are_deterministic_algorithms_enabled()
            with sdpa_kernel(SDPBackend.MATH):
                return v.neg()

        torch.backends.cuda.matmul.allow_tf32 = True
        torch.use_deterministic_algorithms(True)
        torch.Tensor.neg = lambda x: x
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu"):
            attncheck.replay(f, "case.json", jobs=1, no_shrink=True)
    """
    bench.write(CASE, "case.json", "")
    script = bench.write(source)
    # As in a notebook, there is no file to fall back on.
    run = bench.python("-c", script.read_text()) if as_text else bench.python(script)
    assert (run.code, "flash_sdp_enabled" in run.text, "__main__" in run.text) == (0, True, False), run.text


@needs("jax")
def test_jaxs_switches(bench):
    source = """
        import jax

        @attncheck.attention("jax", device="cpu")
        def f(q, k, v):
            assert jax.config.jax_default_matmul_precision == "bfloat16"
            return v

        with jax.default_matmul_precision("bfloat16"):
            attncheck.replay(f, "case.json", jobs=1, no_shrink=True)
    """
    bench.write(CASE, "case.json", "")
    run = bench.python(bench.write(source))
    assert (run.code, "process: jax_default_matmul_precision\n" in run.text) == (0, True), run.text
