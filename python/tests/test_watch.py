"""attncheck.watch() on PyTorch's attention and on decorated kernels."""

import json
import threading

import pytest

import attncheck

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


Q, K, V = normal(2, 4, 20, 16), normal(2, 2, 20, 16, seed=1), normal(2, 2, 20, 16, seed=2)


@attncheck.attention(gqa=True, strided=True, precision="partials")
def kernel(q, k, v, *, causal=True, error=1.0):
    return sdpa(q, k, v, is_causal=causal, scale=error * q.shape[-1] ** -0.5, enable_gqa=True)


class Attend(torch.nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        return x + kernel(x, x, x, error=self.error)


def is_unpatched():
    return attncheck.Kernel.__call__.__module__ == "attncheck._kernel" and not any(
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::scaled_dot_product_attention", key)
        for key in ("CPU", "AutogradCPU")
    )


def test_the_wrong_layer_is_named_once_and_reported_without_its_tensors(tmp_path, capsys):
    model = torch.nn.ModuleDict({"<b>\x1b": Attend(1), "second": Attend(1.2)})
    model = torch.nn.Sequential(torch.nn.Sequential(*model.values()))
    model[0]._modules["<b>\x1b"] = model[0]._modules.pop("0")
    plain = model(Q)
    with attncheck.watch(save=tmp_path / "calls", report=tmp_path / "report") as calls:
        assert not is_unpatched()
        assert torch.equal(model(Q), plain)
    assert is_unpatched()
    assert [(call.name, call.function, call.passed) for call in calls] == [
        ("0.1", "kernel", False),
        ("0.<b>\x1b", "kernel", True),
    ]
    assert "The scores are 1.2 times" in calls[0].diagnosis
    assert "test_watch.py:kernel" in calls[0].diagnosis
    assert list((tmp_path / "calls").iterdir()) == [calls[0].file]

    text, page = capsys.readouterr().out, (tmp_path / "report" / "index.html").read_text()
    assert text.splitlines()[1].split()[0] == "0.1"
    assert "\x1b" not in text + page
    assert "0.&lt;b&gt;" in page
    assert 'class="bars"' in page
    assert "<svg" in page
    assert {path.name for path in (tmp_path / "report").iterdir()} == {"index.html", "watch.json"}
    assert json.loads((tmp_path / "report" / "watch.json").read_text())["verdict"] == "FAIL"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_form_of_sdpa_passes(dtype):
    q, k, v = (x.to(dtype) for x in (Q, K, V))
    mask = normal(2, 1, 20, 20) > -0.5
    with attncheck.watch(quiet=True) as calls:
        sdpa(q, k, v, mask, enable_gqa=True)
        sdpa(q[:, :2], k, v, normal(20, 20, dtype=dtype), scale=0.4)
        sdpa(q[0, :2], k[0], v[0], is_causal=True)
        sdpa(q[0, 0], k[0, 0], v[0, 0])
        sdpa(q.view(2, 2, 2, 20, 16), k[:1, :, None], v[:1, :, None], mask[0])
        with torch.inference_mode():
            sdpa(q[:, :, :1], k[:, :1], v[:, :1])
        with torch.autocast("cpu"):
            sdpa(q.float() * 1.001, q, q)
        worker = threading.Thread(target=sdpa, args=(q, q, q))
        worker.start()
        worker.join()
    assert len(calls) == 8
    assert calls.passed, calls


class ScalesDk(torch.autograd.Function):
    @staticmethod
    def forward(context, k):
        return k.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def test_gradients_are_the_calls_own_and_stay_the_same(tmp_path):
    wrong = attncheck.attention(precision="partials")(lambda q, k, v: sdpa(q, ScalesDk.apply(k), v))

    def gradient():
        x, bias = Q.clone().requires_grad_(), normal(1, 4, 20, 20).requires_grad_()
        y = sdpa(x, 2 * x, x + 1, bias)
        (wrong(y, 0.5 * y, x) * normal(2, 4, 20, 16, seed=3)).sum().backward()
        return x.grad

    plain = gradient()
    with attncheck.watch(save=tmp_path, quiet=True) as calls:
        assert torch.equal(gradient(), plain)
    assert calls[0].passed
    assert set(calls[0].errors) == {"out", "dq", "dk", "dv", "dbias"}
    assert "dk is 2 times" in calls[1].cause
    assert calls[1].file.exists()


def test_an_lse_that_is_a_step_on_the_way_to_the_output_has_no_gradient_of_its_own():
    @attncheck.attention(dtypes="fp32")
    def by_its_lse(q, k, v, *, return_lse):
        scores = q @ k.mT / 4
        lse = scores.logsumexp(-1)
        return (scores - lse[..., None]).exp() @ v, lse

    with attncheck.watch(quiet=True) as calls:
        for weight in (0, 1):
            out, lse = by_its_lse(*(x.float().requires_grad_() for x in (Q[:, :2], K, V)), return_lse=True)
            (out.square().sum() + (lse.sum() if weight else 0)).backward()
    assert [(call.passed, "dq" in call.errors) for call in calls] == [(True, True)] * 2, calls


def test_an_exception_passes_through_and_leaves_nothing_patched(tmp_path):
    with pytest.raises(RuntimeError, match="size"), attncheck.watch(report=tmp_path, quiet=True) as calls:
        kernel(kernel(Q, K, V), K[..., :3], V)
    assert is_unpatched()
    kernel(Q, K, V)
    assert len(calls) == 1
    assert "NOT FINISHED" in (tmp_path / "index.html").read_text()


def test_calls_that_cannot_be_judged_are_listed(capsys):
    with attncheck.watch() as calls:
        sdpa(Q, Q, Q, dropout_p=0.5)
        sdpa(*[Q.double()] * 3)
        sdpa(Q * torch.nan, Q, Q)
        kernel(*[Q.to("meta")] * 3)
    assert (len(calls.unjudged), calls.passed) == (4, False)
    text = capsys.readouterr().out
    for words in ("TOO LITTLE WAS JUDGED", "dropout", "not float64", "must be finite", "meta tensor"):
        assert words in text
    with pytest.warns(attncheck.InconclusiveWarning, match="saw no call"), attncheck.watch() as calls:
        pass
    assert not calls.passed


def test_a_kernel_is_judged_on_its_inputs_as_they_came():
    @attncheck.attention()
    def scales_in_place(q, k, v):
        return sdpa(q.mul_(0.25), k, v, scale=1)

    with attncheck.watch(quiet=True) as outer, attncheck.watch(quiet=True) as inner:
        scales_in_place(Q.clone(), Q, Q)
    assert outer.passed
    assert inner.passed
    assert is_unpatched()


def test_a_large_call_is_sampled_and_its_failures_keep_their_places():
    q, k = normal(2, 2, 2100, 8), normal(2, 1, 2100, 8, seed=1)
    right = sdpa(q, k, k, is_causal=True, enable_gqa=True)

    @attncheck.attention(gqa=True)
    def broken(q, k, v, *, causal=True, at=(), value=0):
        return right.index_put(tuple(torch.tensor(at)), torch.tensor(value).to(right)) if at else right

    with attncheck.watch(quiet=True) as calls:
        broken(q, k, k)
        broken(q, k, k, at=(1, 1, 1234, 5), value=torch.nan)
    assert calls[0].passed
    assert 0.5 < calls[0].judged_share < 1
    assert calls[1].diagnosis.startswith("out[1,1,1234,5] = nan")


@pytest.mark.soak
def test_a_compiled_model_keeps_its_results_and_is_said_to_be_unseen():
    compiled = torch.compile(Attend(1), backend="aot_eager", fullgraph=True)
    plain = compiled(Q)
    with attncheck.watch(quiet=True) as calls:
        assert torch.equal(compiled(Q), plain)
        with torch.compiler.set_stance("force_eager"):
            compiled(Q)
    assert [call.passed for call in calls] == [True]
    assert "torch.compile" in str(calls)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


ANGLES = torch.arange(50)[:, None] * 100.0 ** (-torch.arange(8) / 8)


def test_rope_kernels_of_each_form_are_judged():
    @attncheck.rope(table_dtypes="fp32", backward=True)
    def by_position(q, k, *, cos, sin, positions, sign=1):
        cos, sin = cos[positions][:, None], sign * sin[positions][:, None]
        return tuple(rotated(x.float(), cos, sin).to(x.dtype) for x in (q, k))

    @attncheck.rope(in_place=True)
    def in_place(q, *, theta):
        angles = torch.arange(q.shape[2])[:, None] * theta ** (-torch.arange(8) / 8)
        q.copy_(rotated(q.float(), angles.cos(), angles.sin()))

    @attncheck.rope(rounding="any")
    def on_x(x, cos, sin):
        return rotated(x.unflatten(2, (4, 16)).transpose(1, 2), cos, sin).transpose(1, 2).flatten(2)

    given = {"cos": ANGLES.cos(), "sin": ANGLES.sin(), "positions": torch.arange(40).flip(0).view(2, 20)}
    with attncheck.watch(quiet=True) as calls:
        q, k = by_position(Q.clone().requires_grad_(), K.clone().requires_grad_(), **given)
        (q.sum() + k.square().sum()).backward()
        in_place(Q.clone(), theta=100.0)
        on_x(Q.reshape(2, 20, 64), Q[..., :8], Q[..., 8:])
        by_position(Q, K, **given, sign=-1)
    assert [(call.op, call.passed) for call in calls] == [("rope", True)] * 3 + [("rope", False)], calls
    assert set(calls[0].errors) == {"q_out", "k_out", "dq", "dk"}
    assert "turn the wrong way" in calls[3].diagnosis
