"""Calls a plug-in's kernel on PyTorch tensors, through the structs of attncheck/plugin.h."""

from __future__ import annotations

import ctypes as c
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

DTYPES = {
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float32: 4,
    torch.int32: 8,
    torch.uint8: 16,
    torch.float8_e4m3fn: 32,
    torch.int64: 256,
}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("dtype", c.c_uint32),
        ("rank", c.c_int32),
        *_fields(c.c_int64 * 4, "shape stride"),
    )


class _Context(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        *_fields(c.c_void_p, "user stream workspace"),
        ("workspace_bytes", c.c_size_t),
        ("message", c.c_char * 512),
        ("path", c.c_char * 64),
    )


class _Attention(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        *_fields(_Tensor, "q k v out lse d_out dq dk dv"),
        *_fields(c.c_float, "scale softcap"),
        *_fields(c.c_int32, "causal config"),
        *_fields(c.c_int64, "prefix window_left window_right q_offset"),
        *_fields(_Tensor, "q_segments kv_segments kv_lens alibi_slopes mask bias"),
        *_fields(c.c_int32, "mesh block_q block_kv rank ranks"),
        *_fields(_Tensor, "q_positions kv_positions"),
        *_fields(c.c_int64, "q_valid kv_valid"),
        ("block_map", _Tensor),
        *_fields(c.c_uint32, "exchange shard_order"),
        *_fields(_Tensor, "sinks d_sinks"),
        ("sink_in_lse", c.c_int32),
        *_fields(_Tensor, "d_bias d_lse q_lens"),
        *_fields(c.c_int32, "per_sequence sequences"),
        *_fields(c.c_int64, "max_q_len max_kv_len"),
        *_fields(_Tensor, "cu_seqlens_q cu_seqlens_k page_table kv_indptr kv_indices last_page_len"),
        *_fields(_Tensor, "key_indices k_new v_new q_scale k_scale v_scale"),
        ("scales", c.c_uint32),
    )


class _Rope(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        *_fields(_Tensor, "x out cos sin"),
        *_fields(c.c_uint32, "rounding pairing"),
        ("config", c.c_int32),
    )


class _RopeQk(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        *_fields(_Tensor, "q q_out k k_out positions cos sin dq_out dk_out dq dk"),
        ("theta", c.c_double),
        ("rotary_dim", c.c_int64),
        *_fields(c.c_uint32, "rounding pairing"),
        *_fields(c.c_int32, "in_place config"),
    )


_Pass = c.CFUNCTYPE(c.c_int32, c.c_void_p, c.c_void_p)


class _AttentionDeclaration(c.Structure):
    """Only the leading fields."""

    _fields_ = (
        ("size", c.c_size_t),
        *_fields(_Pass, "forward backward supports"),
        ("workspace_bytes", c.CFUNCTYPE(c.c_size_t, c.c_void_p, c.c_void_p)),
    )


class _RopeDeclaration(c.Structure):
    """Only the leading fields."""

    _fields_ = (("size", c.c_size_t), ("rope", _Pass))


class _Kernel(c.Structure):
    _fields_ = (
        ("size", c.c_size_t),
        *_fields(c.c_uint32, "abi_version device flags"),
        *_fields(c.c_char_p, "name description"),
        *_fields(c.c_void_p, "user open"),
        ("attention", c.POINTER(_AttentionDeclaration)),
        ("rope", c.POINTER(_RopeDeclaration)),
        ("merge", c.c_void_p),
        ("rope_qk", c.POINTER(_RopeDeclaration)),
    )


def _fill(call: c.Structure, fields: dict[str, Any]) -> None:
    for name, value in {"size": c.sizeof(call), **fields}.items():
        if isinstance(value, torch.Tensor):
            shape, stride = (c.c_int64 * 4)(*value.shape), (c.c_int64 * 4)(*value.stride())
            setattr(call, name, _Tensor(value.data_ptr(), DTYPES[value.dtype], value.dim(), shape, stride))
        else:
            setattr(call, name, value)


class Plugin:
    """A library's kernel of this name, or its first. The functions it returns keep their tensors alive."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self._library = c.CDLL(str(path.resolve()))
        self._library.attncheck_get_kernel.restype = c.POINTER(_Kernel)
        listed = itertools.takewhile(bool, map(self._library.attncheck_get_kernel, itertools.count()))
        kernels = {kernel.contents.name.decode(): kernel.contents for kernel in listed}
        self._kernel = kernels[name or next(iter(kernels))]

    def attention(self, **fields: Any) -> tuple[Callable[[], None], Callable[[], None]]:
        """The forward and the backward pass of one call, given as the fields of attncheck_attention."""
        call = _Attention(mesh=1, ranks=1, window_left=-1, window_right=-1, sink_in_lse=1)
        call.sequences = fields["q"].shape[0]
        call.q_valid = call.max_q_len = fields["q"].shape[2]
        call.kv_valid = call.max_kv_len = fields["k"].shape[2]
        _fill(call, fields)
        declared = self._kernel.attention.contents
        context = self._context()
        context.workspace_bytes = declared.workspace_bytes(c.byref(call), c.byref(context))
        fields["workspace"] = torch.empty(context.workspace_bytes, dtype=torch.uint8, device="cuda")
        context.workspace = fields["workspace"].data_ptr()
        return _Bound(declared.forward, call, context, fields), _Bound(
            declared.backward, call, context, fields
        )

    def rope(self, **fields: Any) -> Callable[[], None]:
        """Split RoPE in the BF16 order, given the tensors of attncheck_rope."""
        call = _Rope(rounding=1, pairing=1)
        _fill(call, fields)
        return _Bound(self._kernel.rope.contents.rope, call, self._context(), fields)

    def rope_qk(self, **fields: Any) -> Callable[[], None]:
        """Split RoPE with one rounding, given the fields of attncheck_rope_qk."""
        call = _RopeQk(rounding=2, pairing=1, rotary_dim=fields["q"].shape[3])
        _fill(call, fields)
        return _Bound(self._kernel.rope_qk.contents.rope, call, self._context(), fields)

    def _context(self) -> _Context:
        return _Context(size=c.sizeof(_Context), user=self._kernel.user)


class _Bound:
    def __init__(self, function: Any, call: c.Structure, context: _Context, owned: dict[str, Any]) -> None:
        self._function, self._call, self._context, self._owned = function, call, context, owned

    def __call__(self) -> None:
        self._context.stream = torch.cuda.current_stream().cuda_stream
        if self._function(c.byref(self._call), c.byref(self._context)) != 0:
            raise RuntimeError(self._context.message.decode())
