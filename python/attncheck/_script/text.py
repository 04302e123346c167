"""Writes the recorded calls as Python."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from attncheck._kernel import Declaration
from attncheck._operations.script import form_passes
from attncheck._script import pieces
from attncheck._script.source import Source, expression


@dataclass
class Call:
    tensors: Mapping[str, str]  # for each parameter, and `do`: the arguments of the script's `given`
    options: Mapping[str, Any]
    ranks: int = 1
    differentiated: Sequence[str] = ()  # the parameters beside q, k and v
    repeats: int = 1


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")


def _feature(declared: Declaration, source: Source, call: Call, name: str) -> str:
    if name in call.tensors or name == "rank":
        return name
    if name == "config" and source.configs:
        index = next(n for n, config in enumerate(declared.configs) if config is call.options[name])
        return f"{source.configs}[{index}]"
    return "torch.distributed.group.WORLD" if name == "group" else expression(call.options[name])


def _keeping(results: str) -> str:
    return f"returned += [(result, on_host(result)) for result in [{results}]]"


def _passes(declared: Declaration, source: Source, call: Call, keeps_results: bool) -> Iterator[str]:
    """The lines that leave the outputs in `results`."""
    inputs = "x, cos, sin" if declared.op == "rope" else "q, k, v"
    backward = declared.backward if "do" in call.tensors else False
    features = {name: _feature(declared, source, call, name) for name in declared.parameters}
    if callable(backward) and "return_lse" in features:
        features["return_lse"] = "True"
    returned = "out, lse" if features.get("return_lse") == "True" else "out"
    yield "features = dict({})".format(", ".join(f"{name}={value}" for name, value in features.items()))
    if declared.form is not None:
        yield from form_passes(declared, declared.form, call.tensors, keeps_results)
        return
    if declared.framework != "jax":
        yield f"dirty_free_memory({inputs}{', do' if backward else ''})"

    leaves = ", ".join(["q", "k", "v", *call.differentiated])
    wanted = [f"d{name}" for name in leaves.split(", ")]
    gradients = ", ".join(wanted)
    as_leaves = "".join(f", {name}={name}" for name in call.differentiated)
    forward = f"kernel({inputs}, **{f'dict(features{as_leaves})' if as_leaves else 'features'})"
    through_lse = "dlse" in call.tensors
    if backward is True and declared.framework == "jax" and through_lse:
        yield f"(out, lse), pullback = jax.vjp(lambda {leaves}: tuple({forward}), {leaves})"
        yield f"{gradients} = pullback(jax.device_put((do, dlse), (out.sharding, lse.sharding)))"
    elif backward is True and declared.framework == "jax":
        has_lse = returned != "out"
        yield (
            f"out, pullback{', lse' if has_lse else ''} ="
            f" jax.vjp(lambda {leaves}: {forward}, {leaves}, has_aux={has_lse})"
        )
        yield f"{gradients} = pullback(jax.device_put(do, out.sharding))"
    else:
        if declared.framework == "torch":
            yield f"torch.set_grad_enabled({backward is True})"
        if backward is True:
            yield f"{leaves} = (tensor.detach().requires_grad_() for tensor in ({leaves}))"
        yield f"{returned} = {forward}"
        if "out" in call.tensors:
            yield pieces.CHECKING_OUT
        if keeps_results:
            yield _keeping(returned)
        if backward is True:
            results, incoming = (
                ("(out, lse.requires_grad_())", "(do, dlse)") if through_lse else ("out", "do")
            )
            arguments = f"{results}, ({leaves}), {incoming}"
            yield f"{gradients} = torch.autograd.grad({arguments}, materialize_grads=True)"
    if callable(backward):
        own = {"features": "features", "dlse": "dlse" if through_lse else "None"}
        keywords = "".join(
            f", {name}=" + own.get(name, f'features["{name}"]') for name in declared.backward_parameters
        )
        returned_gradients = ", ".join(f"d{name}" for name in (*"qkv", *declared.differentiated))
        lse = "None" if returned == "out" else "lse"
        yield f"{returned_gradients} = backward(do, q, k, v, out, {lse}{keywords})"
    if backward and keeps_results:
        yield _keeping(gradients)
    names = ["out", *["lse"] * bool(call.options.get("return_lse")), *wanted * bool(backward)]
    yield "results = dict({})".format(", ".join(f"{name}={name}" for name in names))


def _call_text(
    declared: Declaration, source: Source, call: Call, delay: str, checks: str, is_last: bool
) -> str:
    text = "".join(f"{name} = given({arguments})\n" for name, arguments in call.tensors.items())
    watches_memory = pieces.CHECKING_MEMORY in checks
    text += pieces.REMEMBERING_MEMORY * (watches_memory and is_last) + delay + pieces.FAILING_CALL * is_last
    text += "".join(line + "\n" for line in _passes(declared, source, call, keeps_results=watches_memory))
    if is_last and watches_memory:
        text += pieces.CHECKING_EARLIER_RESULTS
        if "out" in call.tensors:
            text += 'results["out"] = on_host(out)\nfeatures["out"][...] = saved["out"]\nreturned.clear()\n'
    text += checks * is_last
    return text if call.repeats == 1 else f"for _ in range({call.repeats}):\n{_indented(text)}"


def _checks(declared: Declaration, has_expected: bool) -> str:
    if has_expected:
        signs = {"rope": pieces.SIGNED_ZEROS, "rope-qk": pieces.SIGNED_ZEROS_IN_FORWARD}
        return pieces.COMPARING.format(signed_zeros=signs.get(declared.op, ""))
    return pieces.CHECKING_MEMORY * (declared.framework != "jax") + (
        pieces.CHECKING_BITS * bool(declared.generated["deterministic"])
    )


def _machine(declared: Declaration, on_gpu: bool, ranks: int) -> str:
    if declared.sharding is not None:
        device, backend = ('f"cuda:{rank}"', "nccl") if on_gpu else ('"cpu"', "gloo")
        return f'device, backend, ranks = {device}, "{backend}", {ranks}\n{pieces.JOINING_RANKS}'
    if declared.framework == "torch":
        return f'device = "cuda"\n{pieces.ON_A_SIDE_STREAM}' if on_gpu else 'device = "cpu"\n'
    if declared.framework == "jax" and not on_gpu:
        return (
            f'jax.config.update("jax_platforms", "cpu")\njax.config.update("jax_num_cpu_devices", {ranks})\n'
        )
    return ""


def script_text(
    declared: Declaration, source: Source, calls: Sequence[Call], on_gpu: bool, has_expected: bool
) -> str:
    """The last call is the one that fails."""
    checks = _checks(declared, has_expected)
    functions = ", ".join(map("{}={}".format, ("kernel", "backward"), source.functions))
    by_rank = declared.sharding is not None
    machine = _machine(declared, on_gpu, max(call.ranks for call in calls))
    delay = pieces.DELAYING_THE_STREAM * (pieces.ON_A_SIDE_STREAM in machine)
    body = [
        pieces.OPENING[declared.framework],
        pieces.LOADING
        + machine
        + "returned = []\n" * (pieces.CHECKING_MEMORY in checks)
        + "first = {}\n" * (pieces.CHECKING_BITS in checks),
        *(_call_text(declared, source, call, delay, checks, call is calls[-1]) for call in calls),
        'print("The kernel did not fail.")\n',
    ]
    start = pieces.STARTING_RANKS.format(ranks=calls[-1].ranks) if by_rank else "    _reproduce()\n"
    return (
        f"{pieces.HEADER}\n{source.text}\n\n\n"
        f"def _reproduce({'rank, meeting_place, ' * by_rank}{functions}):\n"
        + _indented("\n".join(body))
        + f'\n\nif __name__ == "__main__":\n{start}'
    )
