"""The gradients beside dQ, dK and dV: through autograd, a backward function, scripts and assert_attention."""

import pytest
import torch

import attncheck

KERNEL = """
    import torch

    @attncheck.attention(dtypes=["bf16", "fp32"], cross=True, backward=True, gradients={gradients})
    def kernel(q, k, v, *, causal, bias, sinks, return_lse):
        {change}
        scores = q.float() @ k.float().mT * q.shape[3] ** -0.5 + (0 if bias is None else bias.float())
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
        out = (scores.softmax(-1)[..., : k.shape[2]] @ v.float()).to(q.dtype)
        return (out, {lse}) if return_lse else out
"""
SETTINGS = {"bias": "none,normal,large", "backward": "true"}
GRADIENTS = ["sinks", "bias", "lse"]


def kernel(change="", lse="scores.logsumexp(-1)"):
    return KERNEL.format(gradients=GRADIENTS, change=change, lse=lse)


def test_autograd_gives_each(bench):
    judged = bench.judge(kernel(), cases=300, **SETTINGS).passed()["coverage"]["features"]["judged"]
    assert all(judged[f"d{name}"] > 5 for name in GRADIENTS)


@pytest.mark.parametrize(
    ("source", "field"),
    [
        (kernel("sinks = None if sinks is None else sinks.detach()"), "dsinks"),
        (kernel("bias = None if bias is None else bias.detach()"), "dbias"),
        (kernel(lse="scores.logsumexp(-1).detach()"), "dlse"),
    ],
    ids=GRADIENTS,
)
def test_a_detached_one_is_found_and_its_script_fails_too(bench, source, field):
    finding = bench.explain(source, **SETTINGS)
    assert (finding["pass"], finding["case"][field]) == ("backward", True)
    assert "elements are wrong" in bench.run_script_of(finding).text


def test_a_backward_function_that_returns_too_few_is_told_what_to_do(bench):
    source = """
        @declare(backward=lambda do, q, k, v, out, lse: (q, k, v))
        def kernel(q, k, v, *, sinks):
            return attend(q, k, v)
    """
    finding = bench.catch(source, backward="true", sinks="none")
    assert (
        "return (dq, dk, dv, dsinks), or leave out the last ones with `gradients=()`" in finding["diagnosis"]
    )


def called(length):
    """A correct call in BF16, with every gradient."""
    torch.manual_seed(0)
    q, k, v, do = (torch.randn(2, 4, length, 16).bfloat16() for _ in range(4))
    bias, sinks = torch.randn(1, 4, length, length).bfloat16(), torch.randn(4) + 4
    given = {"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks}
    for tensor in given.values():
        tensor.requires_grad_()
    scores = q.float() @ k.float().mT / 4 + bias.float()
    scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, length, 1)], -1)
    out, lse = (scores.softmax(-1)[..., :-1] @ v.float()).bfloat16(), scores.logsumexp(-1)
    dlse = torch.randn_like(lse)
    torch.autograd.backward([out, lse], [do, dlse])
    gradients = {f"d{name}": tensor.grad for name, tensor in given.items()}
    return {**given, **gradients, "out": out, "lse": lse, "do": do, "dlse": dlse}


@pytest.mark.parametrize("name", GRADIENTS)
def test_assert_attention_judges_it_over_many_queries(name):
    call = called(300)
    attncheck.assert_attention(**call)
    with pytest.raises(AssertionError, match=r"^d\w+\["):
        attncheck.assert_attention(**call | {f"d{name}": call[f"d{name}"] * 1.25})


def test_assert_attention_names_an_lse_without_the_sink():
    call = {name: tensor for name, tensor in called(8).items() if not name.startswith("d")}
    scores = call["q"].float() @ call["k"].float().mT / 4 + call["bias"].float()
    call["lse"] = scores.logsumexp(-1)
    with pytest.raises(AssertionError, match="sink_in_lse=False"):
        attncheck.assert_attention(**call)
    attncheck.assert_attention(**call, sink_in_lse=False)


def test_a_sink_may_be_applied_last_by_a_sigmoid(bench):
    source = """
        import torch

        @attncheck.attention(dtypes=["fp32"], backward=True)
        def kernel(q, k, v, *, sinks):
            scores = q @ k.mT * q.shape[3] ** -0.5
            share = 1 if sinks is None else torch.sigmoid(scores.logsumexp(-1) - sinks[:, None])[..., None]
            return scores.softmax(-1) @ v * share
    """
    report = bench.judge(source, "--no-shrink", cases=300, sinks="normal,extreme", dsinks="true").passed()
    assert report["error_over_bound"]["dsinks"] > 0
