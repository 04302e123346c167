"""pytest examples/test_in_pytest.py --attncheck-report reports"""

import torch

import attncheck


@attncheck.attention(dtypes=["bf16", "fp32"], head_dims=range(8, 129, 8), cross=True, backward=True)
def attention(q, k, v, *, scale, causal):
    scores = scale * (q.float() @ k.float().mT)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def test_on_generated_cases():
    attncheck.gate(attention, cases=200)


def test_on_your_own_tensors():
    q, k, v = (torch.randn(2, 4, 100, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    out = attention(q, k, v, scale=0.125, causal=True)
    do = torch.randn_like(out)
    out.backward(do)
    attncheck.assert_attention(out, q, k, v, causal=True, do=do, dq=q.grad, dk=k.grad, dv=v.grad)
