"""A server's batch on the GPU, in the forms that kernels take it, and a check of their results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from plugin import Plugin
from torch import Tensor

Attend = Callable[[], Tensor]  # returns O, as [T, H, D] or as [B, Sq, H, D]

LARGEST_ERROR = 1e-2  # over a row's norm. BF16 rounding gives about 3e-3; `attncheck gate` is the real test
CHECKED_ROWS = 8


def int32(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def starts(lengths: Sequence[int]) -> Tensor:
    return int32([0, *itertools.accumulate(lengths)])


class Batch:
    """Packed BF16 queries, each sequence's last tokens, over a causal cache of shuffled pages."""

    heads, kv_heads = 32, 8

    def __init__(
        self,
        q_lens: Sequence[int],
        kv_lens: Sequence[int],
        fp8: bool = False,
        page_size: int = 16,
        dim: int = 128,
    ) -> None:
        self.q_lens, self.kv_lens, self.fp8, self.page_size, self.dim = q_lens, kv_lens, fp8, page_size, dim
        self.scale = dim**-0.5
        self.k_scale = 0.5 if fp8 else 1.0  # V's is 1, since any other costs FlashInfer a further kernel
        pages = [-(-length // page_size) for length in kv_lens]
        self.q = torch.randn(sum(q_lens), self.heads, dim, dtype=torch.bfloat16, device="cuda")
        pools = torch.randn(2, sum(pages), page_size, self.kv_heads, dim, dtype=torch.bfloat16, device="cuda")
        self.pools = pools.to(torch.float8_e4m3fn) if fp8 else pools
        self.cu_seqlens_q, self.cu_seqlens_k = starts(q_lens), starts(kv_lens)
        self.kv_indptr = starts(pages)
        self.kv_indices = torch.randperm(sum(pages), device="cuda").int()
        self.last_page_len = int32([(length - 1) % page_size + 1 for length in kv_lens])
        self.page_table = torch.nn.utils.rnn.pad_sequence(
            list(self.kv_indices.split(pages)), batch_first=True
        )

    def keys_and_values(self, sequence: int) -> Tensor:
        """[2, Sk, Hkv, D], as stored."""
        codes = self.pools.view(torch.uint8)[:, self.page_table[sequence]]
        return codes.view(self.pools.dtype).flatten(1, 2)[:, : self.kv_lens[sequence]]

    @cached_property
    def packed(self) -> Tensor:
        """The cache without pages: [2, T, Hkv, D]."""
        return torch.cat([self.keys_and_values(n) for n in range(len(self.kv_lens))], dim=1)

    def teraflop(self) -> float:
        pairs = sum(q * k - q * (q - 1) // 2 for q, k in zip(self.q_lens, self.kv_lens, strict=True))
        return 4 * self.heads * self.dim * pairs / 1e12

    def check(self, name: str, out: Tensor) -> None:
        """All of O must be finite, and some rows of the first, last and longest sequences match float32."""
        rows = out.reshape(self.q.shape)
        for n in {0, len(self.q_lens) - 1, self.kv_lens.index(max(self.kv_lens))}:
            k, v = self.keys_and_values(n).float().repeat_interleave(self.heads // self.kv_heads, dim=2)
            queries = torch.linspace(0, self.q_lens[n] - 1, CHECKED_ROWS, device="cuda").long()
            tokens = queries + self.cu_seqlens_q[n]
            scores = torch.einsum("ihd,jhd->hij", self.q[tokens].float(), k) * self.scale * self.k_scale
            hidden = torch.arange(len(k), device="cuda") > queries[:, None] + len(k) - self.q_lens[n]
            exact = torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)
            error = float(((rows[tokens] - exact).norm(dim=2) / exact.norm(dim=2)).max())
            if not (error <= LARGEST_ERROR and rows.isfinite().all()):
                raise SystemExit(f"{name}: O is wrong in sequence {n}: {error:.2g}")

    def on_plugin(self, plugin: Plugin, storage: str = "paged") -> Attend:
        """`storage` is that of K and V: paged, packed, or, with equal lengths and a dense Q, dense."""
        q = self.q[None]
        fields: dict[str, Any] = {"cu_seqlens_q": self.cu_seqlens_q, "per_sequence": 1}
        if storage == "paged":
            cache = self.pools
            fields |= {"page_table": self.page_table, "kv_lens": int32(self.kv_lens)}
        elif storage == "packed":
            cache = self.packed[:, None]
            fields |= {"cu_seqlens_k": self.cu_seqlens_k}
        else:
            q = self.q.view(len(self.q_lens), -1, self.heads, self.dim)
            cache = self.packed.view(2, len(q), -1, self.kv_heads, self.dim)
            fields = {"q_offset": self.kv_lens[0] - self.q_lens[0]}
        if self.fp8:
            k_scale, v_scale = torch.tensor([self.k_scale, 1.0], device="cuda").view(2, 1, 1, 1)
            fields |= {"k_scale": k_scale, "v_scale": v_scale, "scales": 1}
        out = torch.full_like(q, torch.nan)
        tensors = {"q": q, "k": cache[0], "v": cache[1], "out": out}
        forward, _ = plugin.attention(
            **{name: tensor.transpose(1, 2) for name, tensor in tensors.items()},
            **fields,
            scale=self.scale,
            causal=1,
            sequences=len(self.q_lens),
            max_q_len=max(self.q_lens),
            max_kv_len=max(self.kv_lens),
        )

        def attend() -> Tensor:
            forward()
            return out

        return attend
