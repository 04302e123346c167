"""Watches the attention functions of transformers: eager, built-in and registered ones."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import AttentionInterface

from attncheck import _core
from attncheck._calls import dense_call
from attncheck._watch import in_torch
from attncheck._watch.hooks import Patcher
from attncheck._watch.padding import PaddedCall
from attncheck._watch.reading import CannotJudge, Reading, Source

# Tensors that models pass along, and that change nothing in attention unless they mark packed sequences.
_PASSED_ALONG = {
    *("position_ids", "cache_position", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("num_items_in_batch", "labels", "shift_labels", "seq_idx", "token_type_ids"),
}


def _visible_keys(mask: Tensor) -> Tensor | None:
    """Unless it adds more to the scores than 0 and the lowest number."""
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    return visible if bool((visible | (mask <= torch.finfo(mask.dtype).min)).all()) else None


def _full_mask(mask: Tensor, q_len: int, kv_len: int) -> dict[str, Any]:
    """One that says no more than `causal` is taken as that, which any kernel can replay."""
    mask = mask[..., :kv_len]
    if (visible := _visible_keys(mask)) is not None and not mask.requires_grad:
        if bool(visible.all()):
            return {}
        everything = torch.ones(q_len, kv_len, dtype=torch.bool, device=mask.device)
        if q_len <= kv_len and bool((visible == everything.tril(kv_len - q_len)).all()):
            return {"causal": True, "causal_align": "bottom-right"}
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _segments(implementation: str, q: Tensor, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """FlashAttention gets packed sequences by their ends or positions, where the others get a mask."""
    ends, positions = keywords.get("cu_seq_lens_q"), keywords.get("position_ids")
    if "flash" not in implementation or q.shape[0] > 1:
        return {}
    if ends is not None:
        return {
            "segments": torch.bucketize(torch.arange(q.shape[2], device=ends.device), ends, right=True)[None]
        }
    if positions is not None and positions.shape == (1, q.shape[2]) and bool((positions.diff() != 1).any()):
        return {"segments": (positions == positions.min()).cumsum(-1)}
    return {}


def _implied_mask(
    implementation: str, module: Any, q: Tensor, k: Tensor, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """What a function must apply when it gets no mask for each pair of tokens."""
    if implementation in ("eager", "flex_attention"):
        return {}
    q_len, kv_len = q.shape[2], k.shape[2]
    causal = (
        getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    )
    # A static cache is longer than the prompt, and still holds zeros there.
    from_the_start = 1 < q_len < kv_len and (implementation == "sdpa" or not bool(k[:, :, q_len:].any()))
    options: dict[str, Any] = {
        "causal": causal and q_len > 1,
        "causal_align": "top-left" if from_the_start else "bottom-right",
    }
    width = keywords.get("sliding_window")
    if isinstance(width, int) and 0 < width < kv_len:
        options["window"] = (width - 1, None if causal else width - 1)
    return options


def _mask_options(
    implementation: str, module: Any, q: Tensor, k: Tensor, mask: Any, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    q_len, kv_len = q.shape[2], k.shape[2]
    if hasattr(mask, "mask_mod"):
        from torch.nn.attention.flex_attention import create_mask

        mask = create_mask(mask.mask_mod, q.shape[0], mask.shape[1], q_len, kv_len, q.device)
    if mask is None:
        return _implied_mask(implementation, module, q, k, keywords) | _segments(implementation, q, keywords)
    if mask.ndim != 2 or implementation in ("eager", "sdpa"):
        return _full_mask(mask, q_len, kv_len)
    if mask.shape[1] != kv_len or q_len > kv_len:
        raise CannotJudge("its padding mask does not have the length of its keys")
    # FlashAttention's form: it drops the padding's queries too.
    kept = mask.bool()
    pairs = kept[:, None, None, :] & kept[:, None, kv_len - q_len :, None]
    return _implied_mask(implementation, module, q, k, keywords) | {"mask": pairs}


def _read(
    implementation: str,
    /,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *more: Any,
    **keywords: Any,
) -> Reading:
    if keywords.get("dropout") and (implementation != "eager" or module.training):
        raise CannotJudge("it has dropout, so its results are random")
    options = _mask_options(implementation, module, query, key, attention_mask, keywords)
    if (added := keywords.pop("position_bias", None)) is not None:
        options["bias"] = added.detach().float() + options["bias"].float() if "bias" in options else added
    for name, parameter in _core.parameters.items():
        for keyword in parameter.in_transformers:
            if (given := keywords.pop(keyword, None)) is not None:
                options.setdefault(name, given.flatten() if isinstance(given, Tensor) else given)
    options["softcap"] = keywords.get("softcap") or None  # some models pass 0 for none
    unknown = [
        name for name, given in keywords.items() if isinstance(given, Tensor) and name not in _PASSED_ALONG
    ]
    unknown += ["a further positional one"] if more else []
    return Reading(
        PaddedCall.of(dense_call({"q": query, "k": key, "v": value, **options}, copy=True)),
        lambda returned: {"out": returned[0] if isinstance(returned, tuple | list) else returned},
        {"dq": query, "dk": key, "dv": value},
        lambda out: out.transpose(1, 2),
        doubt=f"it has an argument whose meaning attncheck does not know: {unknown[0]}" if unknown else "",
    )


def _known_roundings(implementation: str, /, module: Any, query: Tensor, *_: Any, **__: Any) -> int:
    """Eager attention holds its scores and their gradients in the model's type."""
    return in_torch.of_matmul(query) | (
        in_torch.roundings("scores", "dp") if implementation == "eager" else 0
    )


def install(patcher: Patcher) -> None:
    def watched(implementation: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        if patcher.is_compiling() or hasattr(function, "attncheck_watches"):
            return function
        name = implementation or "eager"
        source = Source(
            "attention",
            name,
            functools.partial(_read, name),
            roundings=functools.partial(_known_roundings, name),
        )
        wrapper = patcher.watched(source, function)
        vars(wrapper)["attncheck_watches"] = True
        return wrapper

    look_up = AttentionInterface.__getitem__
    patcher.replace(AttentionInterface, "__getitem__", lambda self, name: watched(name, look_up(self, name)))
    # Each model has an eager function of its own, which it gives as the default.
    if choose := getattr(AttentionInterface, "get_interface", None):

        def get_interface(self: Any, attn_implementation: str, default: Callable[..., Any]) -> Any:
            return watched(attn_implementation, choose(self, attn_implementation, default))

        patcher.replace(AttentionInterface, "get_interface", get_interface)
