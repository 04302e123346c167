"""`@attention`, and what the decorators share. docs/python.md describes each argument."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ParamSpec

from attncheck import _arguments as read
from attncheck import _core, _parameters, _storage
from attncheck._arguments import Sizes, Strided, Where
from attncheck._kernel import Case, Declaration, Function, Kernel
from attncheck._spelling import choice, dtype_name, unknown

Decorator = Callable[[Function], Kernel]
Arguments = ParamSpec("Arguments")

FRAMEWORKS = ("torch", "jax", "numpy")
_DEVICES = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}
_SHARDINGS, _LAYOUTS = _core.case_fields["shard_order"], _core.case_fields["layout"]
_BACKWARD_TENSORS = ("do", "q", "k", "v", "out", "lse")
_DIFFERENTIABLE = [name for name in _core.parameters if f"d{name}" in _core.operands["attention"]] + ["lse"]
# Each rank of a sharded kernel is a process.
_USUAL_MESHES, _USUAL_RANKS = range(1, 9), range(1, 5)
_MOST_RANKS = 1024


def forgiving(decorator: Callable[Arguments, Decorator]) -> Callable[Arguments, Decorator]:
    """Lets it be used without parentheses, and names the argument that was meant."""
    known = inspect.signature(decorator).parameters

    @functools.wraps(decorator)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords.keys() - known.keys():
            if name in ("atol", "rtol", "tol", "tolerance"):
                raise TypeError(f"there is no {name}: each element's bound is computed. See `precision`")
            raise TypeError(f"attncheck.{decorator.__name__}: {unknown('argument', name, known)}")
        if len(arguments) == 1 and callable(arguments[0]):
            bare: Callable[..., Decorator] = decorator
            return bare(**keywords)(arguments[0])
        return decorator(*arguments, **keywords)

    return checked


def declared_device(framework: str, device: object) -> str | None:
    if device is None:
        return None
    kind = _DEVICES[choice("device", str(device).removesuffix(":0"), _DEVICES)]
    if framework == "numpy" and kind != "cpu":
        raise ValueError("NumPy runs on the CPU only")
    return kind


def shared_items(
    framework: str,
    named: Collection[str],
    tensors: Sequence[str],
    strided: Strided,
    compiles_on: Iterable[str] | None,
    configs: Collection[str],
) -> dict[str, Any]:
    if ("config" in named) != bool(configs):
        raise TypeError("`configs` and the parameter 'config' go together: give both, or neither")
    if framework == "jax" and (strided or "out" in named):
        raise ValueError("JAX's arrays have no strides and cannot be written to: leave out strided and out")
    levels = read.stride_levels(strided, [*tensors, *(["out"] if "out" in named else [])])
    if compiles_on is None and framework == "jax":
        static = ("scale", "softcap", "causal", "prefix", "window", "mask", "bias", "mesh", "return_lse")
        compiles_on = ["dtype", "table_dtype", "shape", "config", *(name for name in static if name in named)]
        compiles_on += ["shared_rows"] * ("mask" in named or "bias" in named)
        compiles_on += _storage.SHAPING_FIELDS * (not _storage.is_dense(named))
    return {
        "strided": levels,
        "compiles_on": read.compile_fields(compiles_on or ()),
        "configs": list(configs),
    }


def _backward_parameters(backward: Function, forward: Collection[str]) -> tuple[str, ...]:
    offered = [name for name in forward if name not in ("out", "return_lse")]
    named = _parameters.named_by(backward, _BACKWARD_TENSORS, [*_parameters.ATTENTION, "features", "dlse"])
    if ("dlse" in named) != ("dlse" in forward) and not _parameters.takes_any_keyword(backward):
        raise TypeError("'lse' in `gradients` and the backward function's parameter 'dlse' go together")
    for name in named:
        if name not in offered and name != "features":
            raise TypeError(f"the backward function takes {name!r}, which the forward function does not")
    return tuple(sorted({*named, *offered})) if _parameters.takes_any_keyword(backward) else named


def _gradients(given: object, named: Collection[str], can_give: bool) -> tuple[str, ...]:
    if given is None:
        learnt = [name for name, parameter in _core.parameters.items() if parameter.is_always_learnt]
        return tuple(name for name in learnt if name in named and can_give)
    chosen = {choice("name in gradients", name, _DIFFERENTIABLE) for name in read.as_list(given)}
    if chosen and not can_give:
        raise ValueError("`gradients` needs `backward`, and is not judged with `sharding`")
    for name in chosen:
        if (parameter := "return_lse" if name == "lse" else name) not in named:
            raise TypeError(f"`gradients` names {name!r}, which needs the parameter {parameter!r}")
    return tuple(sorted(chosen))


def _mesh_ranges(named: Collection[str], meshes: Sizes | None, sharding: str | None) -> list[read.Range]:
    if sharding is not None:
        if "group" not in named or "out" in named:
            raise TypeError(
                "with `sharding`, take the parameter 'group' to reach the other ranks, and no 'out'"
            )
        return read.ranges("meshes", _USUAL_RANKS if meshes is None else meshes)
    for name in _parameters.OF_ONE_RANK:
        if name in named:
            raise TypeError(f"the parameter {name!r} is one rank's: declare `sharding` too")
    if "mesh" not in named and meshes is not None:
        raise TypeError("`meshes` needs the parameter 'mesh', or `sharding`")
    return read.ranges("meshes", _USUAL_MESHES if meshes is None and "mesh" in named else meshes)


@forgiving
def attention(
    framework: str = "torch",
    *,
    device: object = None,
    dtypes: object = ("bf16",),
    bias_dtypes: object = None,
    head_dims: Sizes | None = None,
    v_head_dims: Sizes | None = None,
    q_lengths: Sizes | None = None,
    kv_lengths: Sizes | None = None,
    meshes: Sizes | None = None,
    gqa: bool = False,
    cross: bool = False,
    deterministic: bool = False,
    where: Where = (),
    supports: Callable[[Case], object] | None = None,
    backward: bool | Function = False,
    gradients: str | Iterable[str] | None = None,
    layout: str = "bhsd",
    strided: Strided = False,
    align: int | None = None,
    causal_align: str = "top-left",
    empty_rows: str = "zero",
    lse_base: str | float = "e",
    empty_lse: str | float = "any",
    sink_in_lse: bool = True,
    precision: str | Iterable[str] = (),
    compiles_on: Iterable[str] | None = None,
    configs: Iterable[Any] | None = None,
    sharding: str | None = None,
    shared_rows: bool = False,
    page_sizes: Sizes | None = None,
    kv_dtypes: object = ("same",),
    out_dtype: object = "bf16",
    scales: str | Iterable[str] | None = None,
    unused_keys: str = "finite",
    unused_entries: str = "valid",
    v_in_k: bool = False,
    appends: bool = False,
    invariant: bool = False,
    graph: bool = False,
) -> Decorator:
    """Declares `f(q, k, v, *, ...)` to be attention. Its keyword parameters name the features to test."""
    given = dict(locals())
    conventions = sum(bit for name, (_, bit) in _core.feature_conventions.items() if not given[name])
    framework = choice("framework", framework, FRAMEWORKS)
    layout = choice("layout", layout, _LAYOUTS)
    sharding = None if sharding is None else choice("sharding", sharding, _SHARDINGS)
    launches, conditions = read.named_configs(configs), read.declared_conditions(where)
    if backward is True and framework == "numpy":
        raise ValueError("NumPy has no autograd: give `backward` a function (do, q, k, v, out, lse)")
    if sharding is not None and (framework != "torch" or strided):
        raise ValueError("`sharding` deals dense tensors to torch.distributed ranks; otherwise take 'mesh'")

    def declare(function: Function) -> Kernel:
        named = _parameters.named_by(function, ("q", "k", "v"), _parameters.ATTENTION)
        _parameters.require_companions(named)
        judged = _gradients(gradients, named, bool(backward) and sharding is None)
        flags = [f"d{name}" for name in judged]
        flags += _storage.flags(
            named,
            framework,
            unused_keys,
            unused_entries,
            shared_rows=shared_rows,
            v_in_k=v_in_k,
            appends=appends,
            invariant=invariant,
            graph=graph,
        )
        alignment = choice("causal_align", causal_align, read.ALIGNMENTS)
        mesh_ranges = _mesh_ranges(named, meshes, sharding)
        generated = {
            **shared_items(
                framework, named, ("q", "k", "v", "do", "mask", "bias"), strided, compiles_on, launches
            ),
            **_storage.declared(named, page_sizes, kv_dtypes, scales, out_dtype),
            "features": _parameters.features_declared_by(named)
            | conventions
            | sum(_core.feature_bits[flag] for flag in flags),
            "gqa": bool(gqa),
            # These are there for sequences that have more keys than queries.
            "cross": bool(cross)
            or _storage.is_paged(named)
            or "k_new" in named
            or alignment == "per-sequence",
            "dtypes": read.dtype_set("dtypes", dtypes, also=("e4m3", "e5m2")),
            "side_dtypes": read.dtype_set("bias_dtypes", bias_dtypes),
            "head_dims": read.ranges("head_dims", head_dims),
            "v_head_dims": read.ranges("v_head_dims", v_head_dims),
            "q_lengths": read.ranges("q_lengths", q_lengths),
            "kv_lengths": read.ranges("kv_lengths", kv_lengths),
            "meshes": mesh_ranges,
            "where": conditions + _storage.implied_conditions(named, framework),
            "deterministic": bool(deterministic),
            "backward": bool(backward),
            "layouts": read.bit_set("layout", layout, _LAYOUTS),
            "align": read.alignment(align),
            "causal_aligns": 1 << read.ALIGNMENTS.index(alignment),
            "empty_rows": read.index_of("empty_rows", empty_rows, ("zero", "mean", "never")),
            "lse_base": int(read.is_base_2(lse_base)),
            "empty_lse": read.index_of(
                "empty_lse", "+inf" if str(empty_lse) == "inf" else empty_lse, ("any", "-inf", "+inf")
            ),
            "precision": read.bit_set("precision", precision, read.PRECISIONS),
            "shard_orders": read.bit_set("sharding", sharding or (), _SHARDINGS),
            "lengths_divide": sharding is not None and "q_positions" not in named,
        }
        sizes = {
            n for first, last, step in mesh_ranges for n in range(first, min(last, _MOST_RANKS) + 1, step)
        }
        declaration = Declaration(
            "attention",
            framework,
            declared_device(framework, device),
            named,
            generated,
            supports,
            tuple(launches.values()),
            layout,
            backward,
            _backward_parameters(backward, [*named, *(["dlse"] if "lse" in judged else [])])
            if callable(backward)
            else (),
            tuple(sorted(sizes or {1})),
            sharding,
            tuple(name for name in judged if name != "lse"),
            dtype_name(out_dtype),
        )
        return Kernel(function, declaration)

    return declare
