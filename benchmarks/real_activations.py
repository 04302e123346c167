"""Counts the false alarms of assert_attention on the activations and gradients of a language model.

    pip install transformers
    PYTHONPATH=build/python python benchmarks/real_activations.py [--model NAME] [--tokens N]

The model reads Python's own manual, and then its source. Each layer gives one KV head with its query heads.
"""

import argparse
import collections
import importlib
import inspect
import pydoc_data.topics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attncheck

TEXTS = {"prose": "".join(pydoc_data.topics.topics.values()), "code": inspect.getsource(argparse)}
TYPES = {"BF16": torch.bfloat16, "FP16": torch.float16, "FP32": torch.float32}
OUTCOMES = ("Passed", "With a warning", "Cannot judge", "False alarms")

Tensors = dict[str, Tensor]


def activations(name: str, tokens: int) -> Iterator[tuple[str, Tensors]]:
    """Q, K, V and dO, with the loss summed over the tokens, which keeps dO within FP16's range."""
    transformers = importlib.import_module("transformers")
    layers: list[Tensors] = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        head, group = len(layers) % k.shape[1], q.shape[1] // k.shape[1]
        queries, keys = slice(head * group, (head + 1) * group), slice(head, head + 1)
        layer = {"q": q[:, queries].detach(), "k": k[:, keys].detach(), "v": v[:, keys].detach()}
        out.register_hook(lambda do: layer.update(do=do[:, queries]))
        layers.append(layer)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("recorded", record)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="recorded"
    )
    model.requires_grad_(False).enable_input_require_grads()
    for label, text in TEXTS.items():
        ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
        (model(ids, labels=ids, use_cache=False).loss * ids.shape[1]).backward()
        yield from ((f"{label}, layer {number}", layer) for number, layer in enumerate(layers))
        layers.clear()


def pytorch_flash(q: Tensor, k: Tensor, v: Tensor, do: Tensor) -> dict[str, Any]:
    q, k, v = (x.clone().requires_grad_() for x in (q, k, v))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), do)
    return {"out": out, "dq": dq, "dk": dk, "dv": dv, "precision": "partials"}


def flash_model(q: Tensor, k: Tensor, v: Tensor, do: Tensor) -> dict[str, Any]:
    """The roundings of FlashAttention on a GPU: of P, of O before Delta, and of dS."""
    dtype, scale = q.dtype, q.shape[-1] ** -0.5

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).float()

    q, k, v, do = (x.float() for x in (q, k, v, do))
    scores = scale * (q @ k.mT) + torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
    weights, lse = (scores - scores.amax(-1, keepdim=True)).exp(), scores.logsumexp(-1)
    out = rounded(rounded(weights) @ v / weights.sum(-1, keepdim=True))
    p = (scores - lse[..., None]).exp()
    ds = rounded(p * (do @ v.mT - (do * out).sum(-1, keepdim=True)))
    dk, dv = ((a.mT @ b).sum(1, keepdim=True) for a, b in ((ds, q), (rounded(p), do)))
    results = {"out": out, "dq": scale * (ds @ k), "dk": scale * dk, "dv": dv}
    return {"lse": lse} | {name: x.to(dtype) for name, x in results.items()}


KERNELS: dict[str, Callable[..., dict[str, Any]]] = {
    "the flash model": flash_model,
    "PyTorch's CPU kernel": pytorch_flash,
}


def outcome_of(call: dict[str, Any]) -> tuple[str, str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", attncheck.InconclusiveWarning)
        try:
            attncheck.assert_attention(**call, causal=True)
        except AssertionError as error:
            return "Cannot judge" if "cannot judge" in str(error) else "False alarms", str(error)
    return ("With a warning", str(caught[0].message)) if caught else ("Passed", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()

    table: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for place, layer in activations(arguments.model, arguments.tokens):
        for type_name, dtype in TYPES.items():
            inputs = {name: x.to(dtype) for name, x in layer.items()}
            for kernel_name, kernel in KERNELS.items():
                outcome, message = outcome_of(inputs | kernel(**inputs))
                table[f"{kernel_name} | {type_name}"][outcome] += 1
                if message:
                    print(f"{place}, {kernel_name}, {type_name}: {message.splitlines()[0]}", flush=True)
    print(f"\n| Kernel | Type | {' | '.join(OUTCOMES)} |\n|---|---|--:|--:|--:|--:|")
    for row, counts in sorted(table.items()):
        print(f"| {row} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    return int(any(counts["False alarms"] for counts in table.values()))


if __name__ == "__main__":
    raise SystemExit(main())
