"""Walks the core's table of parameters, so that a feature which misses a step in Python fails here."""

import inspect
import json

import pytest

import attncheck
from attncheck import _core
from attncheck._parameters import OF_ONE_RANK
from attncheck._serving import ARGUMENTS

# test_serving.py has those that change only how the tensors are held.
FEATURES = sorted(set(_core.parameters) - {"return_lse", *ARGUMENTS} | {"kv_lens"})


def with_companion(name):
    return sorted({name, _core.parameters[name].needs} - {""})


@pytest.mark.parametrize("name", FEATURES)
def test_a_kernel_that_ignores_it_is_caught_and_one_that_uses_it_passes(bench, name):
    names = with_companion(name)
    # Without `causal` a prefix means nothing.
    kept = ["causal"] if name == "prefix" else []

    def kernel(used):
        return f"""
            @declare(cross=True)
            def f(q, k, v, *, {", ".join(names)}):
                return attend(q, k, v, {", ".join(f"{one}={one}" for one in used)})
        """

    case = bench.catch(kernel(kept))["case"]
    assert bench.replay(bench.write(kernel(names)), **case).passed()["passed"] == 1

    if (operand := _core.parameters[name].operand) in _core.operands["attention"]:
        assert bench.execute(bench.executable, "export", "case.json", "-o", "case.safetensors").code == 0
        data = (bench.folder / "case.safetensors").read_bytes()
        assert operand in json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


@pytest.mark.parametrize(
    "name", sorted({*FEATURES, *ARGUMENTS, *_core.operands["attention"]} - set(OF_ONE_RANK))
)
def test_assert_attention_takes_it(name):
    assert name in inspect.signature(attncheck.assert_attention).parameters


@pytest.mark.parametrize("name", _core.feature_conventions)
def test_a_convention_can_be_declared_and_asserted(name):
    for function in (attncheck.attention, attncheck.assert_attention):
        assert inspect.signature(function).parameters[name].default is True
