"""What a kernel declares of how it holds its sequences, and the forms in which it then gets them."""

from collections.abc import Collection, Mapping
from typing import Any

from attncheck import _arguments as read
from attncheck import _core
from attncheck._buffer import Buffer
from attncheck._spelling import choice, dtype_name

_DENSE, _PACKED, _PAGED = 1, 2, 4
_SAME_TYPE = 1 << 30
_POOLED_BY = ("page_table", "kv_indptr", "key_indices")
_CODES = _core.case_fields["kv_dtype"][1:]
# What gives a packed or paged tensor its shape, beside the case's sizes.
SHAPING_FIELDS = (
    "spare_tokens",
    "max_slack",
    "page_size",
    "page_table",
    "spare_entries",
    "kv_dtype",
    "scales",
)


def is_paged(named: Collection[str]) -> bool:
    return any(name in named for name in _POOLED_BY)


def is_dense(named: Collection[str]) -> bool:
    return not (is_paged(named) or "cu_seqlens_q" in named or "cu_seqlens_k" in named)


def implied_conditions(named: Collection[str], framework: str) -> list[str]:
    only_indices = "key_indices" in named and "page_table" not in named and "kv_indptr" not in named
    compiles_each_shape = framework == "jax" and not is_dense(named)
    copies_pools = framework == "jax" and is_paged(named)
    return (
        ["key_indices=true"] * only_indices
        + ["static_shapes=true"] * compiles_each_shape
        + ["page_table!=far"] * copies_pools
    )


def _require_lengths(named: Collection[str], page_sizes: list[read.Range]) -> None:
    if is_paged(named) and "cu_seqlens_k" in named:
        raise TypeError(
            "K and V are either packed or paged: with a table, take 'kv_lens' and not 'cu_seqlens_k'"
        )
    if "page_table" in named and "kv_lens" not in named and "last_page_len" not in named:
        raise TypeError("the parameter 'page_table' needs the parameter 'kv_lens' too")
    lacks_lengths = "kv_indptr" in named and "kv_lens" not in named and "last_page_len" not in named
    if lacks_lengths and page_sizes != [(1, 1, 1)]:
        raise TypeError(
            "lists of pages need 'last_page_len' or 'kv_lens' too; for lists of slots, give page_sizes=[1]"
        )
    if page_sizes and not is_paged(named):
        raise TypeError(f"`page_sizes` needs one of the parameters {', '.join(map(repr, _POOLED_BY))}")


def declared(
    named: Collection[str],
    page_sizes: read.Sizes | None,
    kv_dtypes: object,
    scales: object,
    out_dtype: object,
) -> dict[str, Any]:
    """In the terms of the plug-in header."""
    sizes = read.ranges("page_sizes", page_sizes)
    _require_lengths(named, sizes)
    types = {choice("type in kv_dtypes", dtype_name(t), ("same", *_CODES)) for t in read.as_list(kv_dtypes)}
    if not types:
        raise ValueError("kv_dtypes is empty")
    if scales is not None and "k_scale" not in named:
        raise TypeError("`scales` needs the parameters 'k_scale' and 'v_scale'")
    kinds = read.bit_set("kind of scales", scales or "tensor", _core.case_fields["scales"][1:])
    return {
        "q_storages": _PACKED if "cu_seqlens_q" in named else _DENSE,
        "kv_storages": _PAGED if is_paged(named) else _PACKED if "cu_seqlens_k" in named else _DENSE,
        "page_sizes": sizes,
        "kv_dtypes": sum(_SAME_TYPE if name == "same" else read.type_bit(name) for name in types),
        "scales": kinds if "k_scale" in named else 0,
        "scales_q": "q_scale" in named,
        "out_dtype": read.dtype_set("out_dtype", [out_dtype]),
    }


def flags(
    named: Collection[str], framework: str, unused_keys: str, unused_entries: str, **on: bool
) -> list[str]:
    """The names of the feature bits that the decorator's arguments set."""
    if on["appends"] and "k_new" not in named:
        raise TypeError("`appends` needs the parameters 'k_new' and 'v_new'")
    if on["shared_rows"] and "mask" not in named and "bias" not in named:
        raise TypeError("`shared_rows` needs the parameter 'mask' or 'bias'")
    if "k_scale" in named and "v_scale" not in named and not on["v_in_k"]:
        raise TypeError("the parameter 'k_scale' needs the parameter 'v_scale' too")
    if framework == "jax" and (on["appends"] or on["graph"]):
        raise ValueError("JAX's arrays cannot be written to: leave out appends and graph")
    on["any_unused_keys"] = choice("unused_keys", unused_keys, ("finite", "any")) == "any"
    on["any_unused_entries"] = choice("unused_entries", unused_entries, ("valid", "any")) == "any"
    return [name for name, is_on in on.items() if is_on]


def is_packed(operand: _core.Operand, call: Mapping[str, Any]) -> bool:
    batch, _, tokens, columns = operand.dims
    offsets = {"queries": "cu_seqlens_q", "keys": "cu_seqlens_k"}.get(tokens)
    return batch == "batch" and columns != "keys" and offsets in call


def as_given(buffer: Buffer, operand: _core.Operand, call: Mapping[str, Any], layout: str) -> Buffer:
    """From the axes of the plug-in header."""
    channels = range(3, len(buffer.shape))
    if operand.name.endswith("_scale") and call["scales"] != "token":
        return buffer.with_axes(*[1] * (call["scales"] == "head"))
    if is_packed(operand, call):
        return buffer.with_axes(2, 1, *channels) if operand.follows_layout else buffer.with_axes(1, 2)
    return buffer.with_axes(0, 2, 1, *channels) if operand.follows_layout and layout == "bshd" else buffer
