"""ONNX Runtime's CPU kernel for the standard RotaryEmbedding operator, of opset 23."""

import functools
from typing import Any

import onnxruntime
from onnx import TensorProto, helper

import attncheck

Array = Any


@functools.lru_cache(maxsize=64)
def session_for(dtype: Any, rotary_dim: int) -> Any:
    element = helper.np_dtype_to_tensor_dtype(dtype)
    types = {"q": element, "cos": element, "sin": element, "positions": TensorProto.INT64}
    graph = helper.make_graph(
        [helper.make_node("RotaryEmbedding", list(types), ["out"], rotary_embedding_dim=rotary_dim)],
        "rope",
        [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()],
        [helper.make_tensor_value_info("out", element, None)],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@attncheck.rope("numpy", dtypes=("fp16", "fp32"), deterministic=True)
def apply(q: Array, *, cos: Array, sin: Array, positions: Array, rotary_dim: int) -> Any:
    return session_for(q.dtype, rotary_dim).run(
        None, {"q": q, "cos": cos, "sin": sin, "positions": positions}
    )
