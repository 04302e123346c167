"""A ragged, packed, paged or quantised call, judged as the dense calls that have the same results."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from attncheck import _core
from attncheck._calls import OPERANDS, AttentionCall, dense_call
from attncheck._host import HostTensor, Tensor, format_of, host_tensor, strides_of
from attncheck._judged import JudgedCall, together
from attncheck._serving import ARGUMENTS, Array, Sequences, Tokens
from attncheck._spelling import DTYPES

_CODES = ("e4m3", "e5m2", "int8")
# Of the results and of dO: the input whose tokens each has, and the one whose channels.
_SHAPED_LIKE = {"out": "qv", "do": "qv", "dq": "qq", "dk": "kk", "dv": "kv", "lse": "q", "dlse": "q"}
_NOT_WITH_KEY_INDICES = [
    name for name, own in _core.parameters.items() if {*own.fields} & {*_core.excluded_fields["key_indices"]}
]
# In padded elements: a call that is never split, and the most that a part of several sequences has.
_SMALL_CALL, _LARGEST_PART = 1 << 22, 1 << 26
_LARGEST_PAGE, _MOST_PAIRS = 1 << 16, 1 << 31
_NAN_IN_TAILS = "Some last pages hold NaN or infinity past their sequence's end, which a weight of 0 keeps."


def _scale_of(name: str, given: Tensor, tensor: Tensor, tokens: Tokens, heads: int) -> tuple[str, Array]:
    """Its kind, and its values as [tokens or 1, H or 1, 1]."""
    shape = list(np.shape(given))
    if shape == list(tensor.shape[:-1]):
        kind, scale = "token", tokens.of(given)[..., None]
    elif shape in ([], [1], [heads]):
        kind = "head" if shape == [heads] else "tensor"
        scale = host_tensor(given).values.reshape(1, -1, 1)
    else:
        raise ValueError(
            f"{name} has the shape {shape}, but must be [], [{heads}] or {list(tensor.shape[:-1])}"
        )
    scale = scale.astype(np.float32)
    if not np.isfinite(scale).all() and kind != "token":
        raise ValueError(f"{name} must be finite")
    return kind, scale


def _rounding_of(dtype: Any) -> tuple[float, float, float]:
    """A format's largest number, and the relative and absolute steps between its numbers."""
    if dtype == np.int8:
        return 127, 0, 1
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.max), float(limits.eps), float(limits.smallest_subnormal)


@dataclass(frozen=True)
class ServedCall:
    rest: AttentionCall  # the options, and the tensors that are not by token
    sequences: Sequences
    shapes: Mapping[str, Sequence[int]]  # of q, k and v, as they came
    tokens: Mapping[str, HostTensor]  # as [tokens, H, C], with the strides that they came with
    scales: Mapping[str, tuple[str, Array]]  # by the name of what each scales
    lengths_given: frozenset[str]
    caches: Mapping[str, Tensor] = field(default_factory=dict)  # until the call has appended to them
    wrong_append: str = ""

    def with_tensors(self, tensors: Mapping[str, Tensor], copy: bool = False) -> "ServedCall":
        added = {
            name: self._like_input(name, tensor) for name, tensor in tensors.items() if name in _SHAPED_LIKE
        }
        others = {name: tensor for name, tensor in tensors.items() if name not in added}
        call = replace(self, rest=self.rest.with_tensors(others, copy), tokens={**self.tokens, **added})
        if "out" in added and self.caches:
            return replace(call, caches={}, wrong_append=next(self._wrong_appends(), ""))
        return call

    def allowing(self, precision: int) -> "ServedCall":
        return replace(self, rest=self.rest.allowing(precision))

    def in_type_of_results(self) -> "ServedCall":
        dtype = self.tokens["out"].values.dtype
        narrowed = {
            name: tensor.as_type(dtype)
            for name, tensor in self.tokens.items()
            if tensor.format in DTYPES and name not in ("lse", "dlse")
        }
        return replace(self, tokens={**self.tokens, **narrowed})

    def why_unjudged(self) -> str:
        return self.rest.why_unjudged()

    @property
    def has_gradients(self) -> bool:
        is_cache = self.sequences.kv_storage == "paged" or "k_new" in self.tokens
        return not is_cache and self.tokens["k"].format not in _CODES

    def _like_input(self, name: str, tensor: Tensor) -> HostTensor:
        if OPERANDS[name].in_backward and not self.has_gradients:
            raise TypeError("a call that is paged or quantised, or has new keys, is judged without gradients")
        side, channels = _SHAPED_LIKE[name][0], _SHAPED_LIKE[name][1:]
        wanted = [*self.shapes[side][:-1], *(self.shapes[other][-1] for other in channels)]
        is_packed = self.sequences.q_storage == "packed"
        if not channels and (is_packed or self.sequences.layout == "bshd"):
            wanted[-2:] = wanted[:-3:-1]
        if list(tensor.shape) != wanted:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, but must have {wanted}")
        if not channels:
            values = self.sequences.queries.of(tensor.T if is_packed else tensor, "bhsd")
            return HostTensor(values.astype(np.float32)[..., None])
        return HostTensor((self.sequences.queries if side == "q" else self.sequences.keys).of(tensor))

    def _wrong_appends(self) -> Iterator[str]:
        places = self.sequences.appended
        assert places is not None
        for name, cache in self.caches.items():
            held, new = places.of(cache), self.tokens[f"{name}_new"].values
            wanted, slack = new.astype(np.float32), np.float32(0)
            if held.dtype != new.dtype:
                largest, step, least = _rounding_of(held.dtype)
                kind, scale = self.scales.get(name, ("tensor", 1))
                if kind == "token":
                    raise ValueError("new keys bring no scales for each token, so they cannot be appended")
                wanted = np.clip(wanted / scale, -largest, largest)
                slack = np.abs(wanted) * step + least
            for token, head, channel in np.argwhere(~(np.abs(held.astype(np.float32) - wanted) <= slack))[:1]:
                b = int(np.searchsorted(np.cumsum(places.lengths), token, side="right"))
                own = token - places.lengths[:b].sum()
                index = ",".join(map(str, [*places.index_of(b, own, head), channel]))
                yield (
                    f"{name}[{index}] = {float(held[token, head, channel]):.4g} after the call, but new key"
                    f" {own} of sequence {b} belongs there, which has {wanted[token, head, channel]:.4g}"
                )

    def _padded_lengths(self, rows: Array) -> tuple[int, int]:
        own = self.sequences
        return (
            int(max(own.padded_q_len, own.q_lens[rows].max(initial=1))),
            int(max(own.padded_kv_len, own.kv_lens[rows].max(initial=1))),
        )

    def _padded_size(self, rows: Array) -> int:
        q_len, kv_len = self._padded_lengths(rows)
        width = {name: int(np.prod(self.tokens[name].values.shape[1:])) for name in "qkv"}
        return len(rows) * (q_len * width["q"] + kv_len * (width["k"] + width["v"]))

    def _parts(self) -> list[Array]:
        """A server's batch has one long prompt among many decodes, and padding all alike would fill the
        memory. So a large call is judged in parts, each of sequences with similar lengths."""
        own, everything = self.sequences, np.arange(self.sequences.batch)
        has_sums = any(OPERANDS[name].is_output for name in self.rest.tensors)
        if self._padded_size(everything) <= (_LARGEST_PART if has_sums else _SMALL_CALL):
            return [everything]
        similar: dict[tuple[int, ...], list[int]] = {}
        for b in everything:
            if own.q_lens[b] or self.tokens.keys() & {"dk", "dv"}:
                kind = tuple(length.bit_length() for length in self._padded_lengths([b]))
                similar.setdefault(kind, []).append(int(b))
        parts = [
            part
            for rows in similar.values()
            for part in np.array_split(rows, min(len(rows), 1 + self._padded_size(rows) // _LARGEST_PART))
        ]
        return parts or [everything[:0]]

    def _padded(self, name: str, values: Array, rows: Array, scale: Array = None, fill: int = 0) -> Array:
        """[B, tokens, H, C]: one side's tokens, times their scales."""
        of_queries = name == "q" or _SHAPED_LIKE.get(name, "k")[0] == "q"
        lengths = (self.sequences.queries if of_queries else self.sequences.keys).lengths
        shape = (max(1, len(rows)), self._padded_lengths(rows)[0 if of_queries else 1], *values.shape[1:])
        dense, ends = np.full(shape, fill, values.dtype if scale is None else np.float32), np.cumsum(lengths)
        for n, b in enumerate(rows):
            own = slice(ends[b] - lengths[b], ends[b])
            dense[n, : lengths[b]] = values[own]
            if scale is not None:
                dense[n, : lengths[b]] *= scale[own] if len(scale) == len(values) else scale
        return dense

    def _real_values(self, name: str, rows: Array) -> Array:
        tensor, own = self.tokens[name], self.sequences
        scale = self.scales.get(name, ("", np.ones((1, 1, 1))))[1] if tensor.format in _CODES else None
        dense = self._padded(name, tensor.values, rows, scale)
        if (new := self.tokens.get(f"{name}_new")) is not None:
            values = new.values.astype(np.float32) * scale if new.format in _CODES else new.values
            for n, b in enumerate(rows):
                first, count = own.q_lens[:b].sum(), own.q_lens[b]
                dense[n, own.kv_lens[b] - count : own.kv_lens[b]] = values[first : first + count]
        return dense

    def _by_token(self, rows: Array) -> Iterator[tuple[str, HostTensor]]:
        def arranged(values: Array) -> Array:
            return values if self.sequences.layout == "bshd" else values.swapaxes(1, 2)

        for name, tensor in self.tokens.items():
            if name in ("lse", "dlse"):
                yield name, HostTensor(self._padded(name, tensor.values, rows)[..., 0].swapaxes(1, 2))
            elif not name.endswith("_new"):
                values, strides = self._real_values(name, rows), tensor.strides
                if strides is not None and len(strides) == 3:
                    token, head, channel = strides
                    middle = (token, head) if self.sequences.layout == "bshd" else (head, token)
                    strides = (token * values.shape[1], *middle, channel)
                yield name, HostTensor(arranged(values), strides)
        for name, (kind, scale) in self.scales.items():
            dense = self._padded(name, scale, rows, fill=1) if kind == "token" else scale[None]
            # A replay divides the real values by these.
            yield f"{name}_scale", HostTensor(arranged(np.where(dense == 0, np.float32(1), dense))[..., 0])

    def _others(self, rows: Array, is_whole: bool) -> Iterator[tuple[str, HostTensor]]:
        """Masks, biases and segment ids keep their batch axis, and may be padded further."""
        own, (q_len, kv_len) = self.sequences, self._padded_lengths(rows)
        sizes = {"queries": (own.padded_q_len, q_len), "keys": (own.padded_kv_len, kv_len)}
        for name, tensor in self.rest.tensors.items():
            values, dims = tensor.values, [dim for dim in OPERANDS[name].dims if dim]
            if OPERANDS[name].is_output and not is_whole:
                continue
            for axis, dim in zip(range(values.ndim)[::-1], dims[::-1], strict=False):
                before, size = (slice(None),) * axis, values.shape[axis]
                if dim == "batch" and size not in (1, own.batch):
                    raise ValueError(f"{name} has {size} batch rows, but there are {own.batch} sequences")
                if dim == "batch" and size > 1 and not is_whole:
                    values = values[(*before, rows)]
                elif dim in sizes and not sizes[dim][0]:
                    values = values[(*before, slice(sizes[dim][1]))]
            if not values.size:
                values = np.zeros([max(1, size) for size in values.shape], values.dtype)
            yield name, tensor if values is tensor.values else HostTensor(values)

    def _listed_keys(self, lists: Sequence[Array], rows: Array) -> Array:
        q_len, kv_len = self._padded_lengths(rows)
        if len(rows) * q_len * kv_len > _MOST_PAIRS:
            raise ValueError(f"key_indices has {q_len} queries on {kv_len} slots, which is over 2^31 pairs")
        mask = np.zeros((max(1, len(rows)), 1, q_len, kv_len), bool)
        for n, b in enumerate(rows):
            queries, places = np.nonzero(lists[b] >= 0)
            mask[n, 0, queries, lists[b][queries, places]] = True
        return mask

    def _part(self, rows: Array) -> AttentionCall:
        own = self.sequences
        tensors = dict(self._by_token(rows)) | dict(self._others(rows, len(rows) == own.batch))
        for name, lengths, padded in (
            ("q_lens", own.q_lens, own.padded_q_len),
            ("kv_lens", own.kv_lens, own.padded_kv_len),
        ):
            if name in self.lengths_given or not padded or not len(rows):
                tensors[name] = HostTensor((lengths[rows] if len(rows) else np.zeros(1)).astype(np.int32))
        if own.lists is not None:
            tensors["mask"] = HostTensor(self._listed_keys(own.lists, rows))
        call = replace(self.rest, tensors=tensors)
        if "kv_dtype" not in call.options:
            return call
        if (dtype := self.tokens["out"].format) not in DTYPES:
            raise TypeError(f"out must be a tensor of bfloat16, float16 or float32, not {dtype}")
        return call.with_option("dtype", dtype)

    def _with_unscaled_new_keys(self) -> "ServedCall":
        """A mistake in a scale leaves the new keys as they are, which only scales by token can say."""
        if "k_new" not in self.tokens or self.tokens["k_new"].format in _CODES or not self.scales:
            return self
        scales = {
            name: ("token", np.broadcast_to(scale, (*self.tokens[name].values.shape[:2], 1)))
            for name, (_, scale) in self.scales.items()
        }
        return replace(self, scales=scales)

    def to_save(self, result: JudgedCall) -> AttentionCall:
        return self._part(np.array(result.sequences, np.int64))

    def _places(self, detail: str, rows: Array) -> Iterator[str]:
        """The core counts sequences and their tokens, where the user has other indices."""
        own = self.sequences
        if found := re.match(r"(out|lse|dq|dk|dv)\[([\d,]+)\]", detail):
            name, (row, head, token, *channel) = found[1], map(int, found[2].split(","))
            tokens, noun = (own.keys, "key") if name in ("dk", "dv") else (own.queries, "query")
            if len(tokens.places) == 1 and token < tokens.lengths[rows[row]]:
                index = [*tokens.index_of(rows[row], token, head), *channel]
                listed = ",".join(map(str, index[::-1] if name == "lse" else index))
                yield f"That is {noun} {token} of sequence {rows[row]}: {name}[{listed}] as it is packed."
        if len(rows) < own.batch:
            listed = ", ".join(map(str, rows[:12])) + ", ..." * (len(rows) > 12)
            yield f"This large call was judged in parts. This one's batch rows are the sequences {listed}."
        if "unused_keys" in self.rest.options and re.search(r"= -?(nan|inf)", detail):
            yield _NAN_IN_TAILS

    def judge(self, sample: bool = False, explain: bool = True) -> JudgedCall:
        call, results, weights = self._with_unscaled_new_keys(), [], []
        for rows in self._parts():
            # Only the true scales give the codes of the new keys, so they decide first.
            result = self._part(rows).judge(sample, explain and call is self)
            if result.passed is False and call is not self:
                result = call._part(rows).judge(sample, explain)
            if result.passed is False:
                result.sequences = rows.tolist()
                detail, _, causes = result.diagnosis.partition("\n")
                result.diagnosis = "\n".join([detail, *self._places(detail, rows), causes])
                return result
            results.append(result)
            weights.append(max(1, int(self.sequences.q_lens[rows].sum())))
        whole = together(results, weights)
        whole.unjudged |= {
            name: 1.0 for name in self.rest.tensors if OPERANDS[name].is_output and name not in whole.errors
        }
        if self.wrong_append:
            whole.passed, whole.diagnosis = False, self.wrong_append
            whole.sequences = self._parts()[0].tolist()
        return whole


def _paging(sequences: Sequences, k: Tensor, v: Tensor) -> dict[str, Any]:
    """A replay lays out pages of its own, so it is told what kind of table this was."""
    if sequences.kv_storage != "paged":
        return {}
    last = int(sequences.keys.places[0].max(initial=0))
    is_far = last * max(np.prod(k.shape[1:]), (strides_of(k) or [0])[0]) >= 2**31
    options = {
        "page_size": min(sequences.page_size, _LARGEST_PAGE),
        "page_table": "far" if is_far else "high" if last >= 2**15 else "shuffled",
    }
    tails = sequences.tails
    if tails is not None and not all(np.isfinite(tails.of(x).astype(np.float32)).all() for x in (k, v)):
        options["unused_keys"] = "nan"
    return options


def _quantisation(
    inputs: Mapping[str, Tensor], tokens: Mapping[str, HostTensor], own: Sequences, given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, tuple[str, Array]]]:
    """The options that it adds, and the scales."""
    formats = {name: tensor.format for name, tensor in tokens.items()}
    for name, like in (("v", "k"), ("v_new", "k_new")):
        if formats.get(name) != formats.get(like):
            raise TypeError(f"{name} is {formats[name]}, but {like} is {formats[like]}")
    if formats.get("k_new", formats["q"]) not in (formats["q"], formats["k"]) and formats["q"] in DTYPES:
        raise TypeError(f"k_new is {formats['k_new']}, but q is {formats['q']}")
    scales = {}
    for name, tensor in inputs.items():
        if (scale := given.get(f"{name}_scale")) is None:
            continue
        places, heads = own.queries if name == "q" else own.keys, tokens[name].values.shape[1]
        kind, values = _scale_of(f"{name}_scale", scale, tensor, places, heads)
        if formats[name] in _CODES:
            scales[name] = (kind, values)
        elif (values != 1).any():
            raise TypeError(f"{name}_scale is for FP8 and INT8 codes, but {name} is {formats[name]}")
    if "k" in scales and given.get("v_in_k"):
        scales.setdefault("v", scales["k"])
    if scales and not scales.keys() >= {"k", "v"}:
        raise TypeError("a call with scales needs both k_scale and v_scale, unless v_in_k=True")
    if formats.get("k_new") in _CODES and scales.get("k", ("",))[0] == "token":
        raise TypeError("new keys have no scales for each token, so they cannot be codes")
    options = {f"{side}_dtype": formats[side[0]] for side in ("q", "kv") if formats[side[0]] in _CODES}
    if "q_dtype" in options and "kv_dtype" not in options:
        raise TypeError(f"q is {formats['q']}, but k is {formats['k']}: a quantised Q needs a quantised K")
    if scales:
        options["scales"] = max((kind for kind, _ in scales.values()), key=("tensor", "head", "token").index)
    return options, scales


def _view_of(tensor: Tensor) -> tuple[int, ...] | None:
    """The strides of a tensor that is neither contiguous nor broadcast."""
    strides, pitch, is_contiguous = strides_of(tensor), 1, True
    for size, stride in zip(tensor.shape[::-1], (strides or ())[::-1], strict=False):
        is_contiguous, pitch = is_contiguous and (size == 1 or stride == pitch), pitch * size
    return None if strides is None or is_contiguous or 0 in strides else strides


def is_served(arguments: Mapping[str, Any]) -> bool:
    """Whether the core cannot take the call's tensors as they are."""
    inputs = [arguments[name] for name in "qkv" if hasattr(arguments.get(name), "shape")]
    return len(inputs) == 3 and (
        any(arguments.get(name) is not None for name in ARGUMENTS if name != "kv_lens")
        or any(format_of(tensor) in _CODES or 0 in tensor.shape for tensor in inputs)
    )


def served_call(arguments: Mapping[str, Any], copy: bool) -> ServedCall:
    inputs = {name: arguments[name] for name in "qkv"}
    results = {name: arguments[name] for name in _SHAPED_LIKE if arguments.get(name) is not None}
    by_token = {*inputs, *results, *ARGUMENTS}
    rest = dense_call({name: value for name, value in arguments.items() if name not in by_token}, copy)
    q, k, v = inputs.values()
    own = Sequences(q, k, rest.options["layout"], arguments)
    if list(v.shape[:-1]) != list(k.shape[:-1]):
        raise ValueError(f"v has the shape {list(v.shape)}, but k has {list(k.shape)}")
    for name in _NOT_WITH_KEY_INDICES if own.lists is not None else ():
        given = arguments.get(name)
        if given is not None and not (isinstance(given, int) and given == 0):
            raise ValueError(f"key_indices says all that a query sees, so {name} cannot go with it")

    tokens = {
        name: HostTensor((own.queries if name == "q" else own.keys).of(tensor), _view_of(tensor))
        for name, tensor in inputs.items()
    }
    has_new = arguments.get("k_new") is not None
    for name in ("k", "v") if has_new else ():
        new, (heads, channels) = arguments[f"{name}_new"], tokens[name].values.shape[1:]
        wanted = [*q.shape[:-1], channels]
        wanted[2 if own.q_storage == "dense" and own.layout == "bshd" else 1] = heads
        if list(new.shape) != wanted:
            raise ValueError(f"{name}_new has the shape {list(new.shape)}, but must have {wanted}")
        tokens[f"{name}_new"] = HostTensor(own.queries.of(new))
    options, scales = _quantisation(inputs, tokens, own, arguments)
    options |= {"q_storage": own.q_storage, "kv_storage": own.kv_storage, **_paging(own, k, v)}
    # No case has these together, and they matter only to a replay.
    if has_new and own.kv_storage != "packed" and "q_dtype" not in options:
        options["new_keys"] = True
    call = ServedCall(
        replace(rest, options={**rest.options, **options}),
        own,
        {name: tuple(tensor.shape) for name, tensor in inputs.items()},
        tokens,
        scales,
        frozenset(name for name in ("q_lens", "kv_lens") if arguments.get(name) is not None),
        {} if own.appended is None else {"k": k, "v": v},
    )
    return call.with_tensors(results, copy)
