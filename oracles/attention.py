"""Attention and its gradients in float64, on whole score matrices."""

from dataclasses import dataclass, replace

import numpy as np

from oracles.arrays import Array, Flags, Integers, Reals

PADDING = -1


@dataclass(frozen=True)
class Problem:
    q: Reals  # [B, H, Sq, D]
    k: Reals  # [B, Hkv, Sk, D]
    v: Reals  # [B, Hkv, Sk, Dv]
    scale: float
    # Each token's index in its whole sequence, or PADDING.
    q_tokens: Integers
    kv_tokens: Integers
    q_offset: int | Integers = 0  # Sk - Sq with bottom-right alignment, or [B] with per-sequence
    d_out: Reals | None = None
    softcap: float | None = None
    causal: bool = False
    prefix: int = 0
    window_left: int | None = None
    window_right: int | None = None
    q_segments: Integers | None = None  # [B, Sq]
    kv_segments: Integers | None = None  # [B, Sk]
    q_lens: Integers | None = None  # [B]
    kv_lens: Integers | None = None  # [B]
    mask: Flags | None = None  # [B or 1, H or 1, Sq or 1, Sk]
    bias: Reals | None = None  # the same
    alibi_slopes: Reals | None = None  # [H]
    sinks: Reals | None = None  # [H]
    sink_in_lse: bool = True
    wants_dsinks: bool = True  # given sinks and d_out
    wants_dbias: bool = True  # given a bias and d_out
    d_lse: Reals | None = None  # [B, H, Sq]; needs d_out, and the sink in LSE

    @property
    def group(self) -> int:
        """How many query heads read each KV head."""
        return int(self.q.shape[1] // self.k.shape[1])

    @property
    def distances(self) -> Integers:
        """[B or 1, 1, Sq, Sk]: j - p for each query and key."""
        return np.asarray(self.kv_tokens - self.q_tokens[:, None] - np.reshape(self.q_offset, (-1, 1, 1, 1)))

    @property
    def is_query(self) -> Flags:
        """[B or 1, 1, Sq]: false for padding, and past a sequence's end."""
        end = np.inf if self.q_lens is None else self.q_lens
        return np.asarray((self.q_tokens != PADDING) & (self.q_tokens < np.reshape(end, (-1, 1, 1))))

    def by_query_head(self, by_kv_head: Reals) -> Reals:
        return np.repeat(by_kv_head, self.group, axis=1)

    def summed_by_kv_head(self, by_query_head: Reals) -> Reals:
        batch, _, keys, channels = by_query_head.shape
        return np.asarray(by_query_head.reshape(batch, -1, self.group, keys, channels).sum(axis=2))

    def select(self, queries: Integers, keys: Integers) -> "Problem":
        """The problem on those queries and keys, with zeros wherever an index is PADDING."""

        def pick(array: Array | None, axis: int, indices: Integers) -> Array | None:
            return None if array is None else gather(array, axis, indices)

        def pick_pairs(pairs: Array | None) -> Array | None:
            shares_row = pairs is not None and pairs.shape[2] < len(self.q_tokens)
            return pick(pairs if shares_row else pick(pairs, 2, queries), 3, keys)

        return replace(
            self,
            q=gather(self.q, 2, queries),
            k=gather(self.k, 2, keys),
            v=gather(self.v, 2, keys),
            q_tokens=np.where(queries == PADDING, PADDING, self.q_tokens[queries]),
            kv_tokens=np.where(keys == PADDING, PADDING, self.kv_tokens[keys]),
            d_out=pick(self.d_out, 2, queries),
            d_lse=pick(self.d_lse, 2, queries),
            q_segments=pick(self.q_segments, 1, queries),
            kv_segments=pick(self.kv_segments, 1, keys),
            mask=pick_pairs(self.mask),
            bias=pick_pairs(self.bias),
        )


def gather(array: Array, axis: int, indices: Integers) -> Array:
    picked = np.take(array, indices, axis=axis)
    np.moveaxis(picked, axis, 0)[indices == PADDING] = 0
    return picked


def visible(problem: Problem) -> Flags:
    """[B, H, Sq, Sk]: whether each query sees each key."""
    ahead, j = problem.distances, problem.kv_tokens
    seen: Flags = problem.is_query[..., None] & (j != PADDING)
    if problem.causal:
        seen = seen & ((ahead <= 0) | (j < problem.prefix))
    if problem.window_left is not None:
        seen = seen & (-problem.window_left <= ahead)
    if problem.window_right is not None:
        seen = seen & (ahead <= problem.window_right)
    if problem.q_segments is not None and problem.kv_segments is not None:
        seen = seen & (problem.q_segments[:, None, :, None] == problem.kv_segments[:, None, None, :])
    if problem.kv_lens is not None:
        seen = seen & (j < problem.kv_lens[:, None, None, None])
    if problem.mask is not None:
        seen = seen & problem.mask
    if problem.bias is not None:
        seen = seen & (problem.bias != -np.inf)
    return np.broadcast_to(seen, (*problem.q.shape[:3], len(j)))


def scaled_products(problem: Problem) -> Reals:
    return problem.scale * (problem.q @ problem.by_query_head(problem.k).mT)


def scores(problem: Problem) -> Reals:
    """[B, H, Sq, Sk], with -inf for hidden keys."""
    s = scaled_products(problem)
    if problem.softcap is not None:
        s = problem.softcap * np.tanh(s / problem.softcap)
    if problem.bias is not None:
        s = s + problem.bias
    if problem.alibi_slopes is not None:
        s = s - problem.alibi_slopes[:, None, None] * np.abs(problem.distances)
    return np.where(visible(problem), s, -np.inf)


def logits(problem: Problem) -> Reals:
    """[B, H, Sq, Sk + 1]: the scores and then the sink, which is -inf where there is none."""
    s = scores(problem)
    sinks = -np.inf if problem.sinks is None else problem.sinks[:, None, None]
    return np.concatenate([s, np.broadcast_to(sinks, (*s.shape[:3], 1))], axis=-1)


def softmax(s: Reals) -> tuple[Reals, Reals]:
    """The probabilities and the LSE along the last axis. A row of -inf gives zeros and -inf."""
    highest = s.max(axis=-1, keepdims=True)
    empty = highest == -np.inf
    weights = np.exp(s - np.where(empty, 0, highest))
    total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    return weights / total, (highest + np.log(total))[..., 0]


def summed_like(pairs: Reals, bias: Reals) -> Reals:
    """Over the axes that the bias broadcasts."""
    return np.asarray(
        pairs.sum(axis=tuple(axis for axis in (0, 1, 2) if bias.shape[axis] == 1), keepdims=True)
    )


def attend(problem: Problem) -> dict[str, Reals]:
    """out and lse; with d_out, also dq, dk and dv, and the other gradients that are wanted."""
    k, v = problem.by_query_head(problem.k), problem.by_query_head(problem.v)
    weights, lse = softmax(logits(problem))
    p, p_sink = weights[..., :-1], weights[..., -1:]
    results = {"out": p @ v, "lse": lse if problem.sink_in_lse else softmax(scores(problem))[1]}
    if problem.d_out is None:
        return results

    dp = problem.d_out @ v.mT
    delta = (p * dp).sum(axis=-1, keepdims=True)
    if problem.d_lse is not None:
        delta = delta - problem.d_lse[..., None]
    ds = p * (dp - delta)
    if problem.sinks is not None and problem.wants_dsinks:
        results["dsinks"] = -(p_sink * delta).sum(axis=(0, 2, 3))
    if problem.bias is not None and problem.wants_dbias:
        results["dbias"] = summed_like(ds, problem.bias)
    if problem.softcap is not None:
        ds = ds * (1 - np.tanh(scaled_products(problem) / problem.softcap) ** 2)
    return results | {
        "dq": problem.scale * (ds @ k),
        "dk": problem.summed_by_kv_head(problem.scale * (ds.mT @ problem.q)),
        "dv": problem.summed_by_kv_head(p.mT @ problem.d_out),
    }
