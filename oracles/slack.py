"""How far two float64 evaluations of attention may differ, to first order, whatever order they sum in."""

from dataclasses import replace

import numpy as np

from oracles.arrays import Reals
from oracles.attention import Problem, logits, softmax, summed_like, visible

# Twice the unit roundoff, since both evaluations round. A sum of n terms errs by n * EPS of their magnitudes.
EPS = float(np.finfo(np.float64).eps)
# The reference counts a smaller weight as zero. The smallest positive float32 is about exp(-103).
NEGLIGIBLE = 2 * float(np.exp(-300))
# What one call of exp, log or tanh may cost, with the product or quotient around it.
CALL = 4


def _product_error(problem: Problem) -> Reals:
    magnitude = np.abs(problem.q) @ np.abs(problem.by_query_head(problem.k)).mT
    return np.asarray(EPS * (problem.q.shape[3] + 1 + CALL) * abs(problem.scale) * magnitude)


def _score_error(problem: Problem) -> Reals:
    # The softcap never magnifies an error. Each later term is rounded into the score, and again when the
    # maximum is subtracted.
    error = _product_error(problem)
    if problem.bias is not None:
        error = error + 3 * EPS * np.abs(problem.bias)
    if problem.alibi_slopes is not None:
        error = error + 3 * EPS * np.abs(problem.alibi_slopes[:, None, None] * problem.distances)
    return np.where(visible(problem), error, 0)


def _row_sums(pairs: Reals) -> Reals:
    return np.asarray(pairs.sum(axis=-1, keepdims=True))


def attention_slack(problem: Problem) -> dict[str, Reals]:
    """For each element of each result of `attend`."""
    queries, keys = len(problem.q_tokens), len(problem.kv_tokens)
    k, v = np.abs(problem.by_query_head(problem.k)), np.abs(problem.by_query_head(problem.v))
    weights, lse = softmax(logits(problem))
    p, p_sink = weights[..., :-1], weights[..., -1:]
    sink_error = 0 if problem.sinks is None else 3 * EPS * np.abs(problem.sinks[:, None, None])
    score_error = _score_error(problem)
    lse_size = np.where(np.isfinite(lse), np.abs(lse), 0)[..., None]
    lse_error = _row_sums(p * score_error) + p_sink * (sink_error + EPS) + EPS * (keys + 2 * CALL + lse_size)
    # With the sum that P then enters.
    p_error = p * (score_error + lse_error + EPS * (keys + CALL)) + NEGLIGIBLE * visible(problem)
    slack = {"out": p_error @ v, "lse": lse_error[..., 0]}
    if problem.sinks is not None and not problem.sink_in_lse:
        slack["lse"] = attention_slack(replace(problem, sinks=None, d_out=None))["lse"]
    if problem.d_out is None:
        return slack

    d_out = np.abs(problem.d_out)
    dp_size = d_out @ v.mT
    delta_size, delta_error = _row_sums(p * dp_size), _row_sums(p_error * dp_size)
    if problem.d_lse is not None:
        delta_size = delta_size + np.abs(problem.d_lse[..., None])
    difference_size = dp_size + delta_size  # of dP - Delta
    if problem.sinks is not None and problem.wants_dsinks:
        summing = EPS * (v.shape[3] + len(v) * queries + CALL)
        p_sink_error = p_sink * (sink_error + lse_error + summing) + NEGLIGIBLE
        slack["dsinks"] = (p_sink_error * delta_size + p_sink * delta_error).sum(axis=(0, 2, 3))
    if problem.bias is not None and problem.wants_dbias:
        terms = len(v) * v.shape[1] * (queries if problem.bias.shape[2] == 1 else 1)
        summing = EPS * (v.shape[3] + terms + CALL)
        term_error = (p_error + p * summing) * difference_size + p * delta_error
        slack["dbias"] = summed_like(term_error, problem.bias)
    # dP sums over channels, and dK and dV over all the queries of a group.
    relative: Reals | float = EPS * (v.shape[3] + queries * problem.group + CALL)
    dv_error = (p_error + p * relative).mT @ d_out
    if problem.softcap is not None:
        relative = relative + 2 * (_product_error(problem) / problem.softcap + EPS * CALL)  # of 1 - tanh^2
    ds_error = (p_error + p * relative) * difference_size + p * delta_error
    ds_error = abs(problem.scale) * ds_error
    return slack | {
        "dq": ds_error @ k,
        "dk": problem.summed_by_kv_head(ds_error.mT @ np.abs(problem.q)),
        "dv": problem.summed_by_kv_head(dv_error),
    }
