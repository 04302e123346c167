"""ONNX Runtime's CPU kernel for the standard RotaryEmbedding operator, of opset 23."""

import functools
from typing import Any

import attncheck
from attncheck.adapters._libraries import imported

from_runtime = functools.partial(imported, "onnxruntime 1.23 or later", "onnxruntime")
InferenceSession, SessionOptions = from_runtime("InferenceSession"), from_runtime("SessionOptions")
helper = imported("onnx 1.18 or later", "onnx", "helper")

Array = Any


@functools.lru_cache(maxsize=64)
def session_for(types: tuple[tuple[str, Any], ...], **attributes: int) -> Any:
    def described(name: str, dtype: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    graph = helper.make_graph(
        [helper.make_node("RotaryEmbedding", list(dict(types)), ["out"], **attributes)],
        "rope",
        [described(name, dtype) for name, dtype in types],
        [described("out", dict(types)["q"])],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    options = SessionOptions()
    options.intra_op_num_threads = 1
    return InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


# It refuses more tokens than the tables have rows, whatever their positions.
@attncheck.rope("numpy", dtypes=("fp16", "fp32"), where="q_len<=max_position", deterministic=True)
def apply(q: Array, *, cos: Array, sin: Array, positions: Array, rotary_dim: int, interleaved: bool) -> Any:
    inputs = {"q": q, "cos": cos, "sin": sin, "positions": positions}
    types = tuple((name, array.dtype) for name, array in inputs.items())
    return session_for(types, rotary_embedding_dim=rotary_dim, interleaved=int(interleaved)).run(None, inputs)
