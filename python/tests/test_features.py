"""Walks the core's table of features, so that one which misses a step on the Python side fails here."""

import inspect
import json

import pytest
from safetensors import safe_open

import attncheck
from attncheck import _core

PARAMETERS = [name for name in _core.parameters if name != "return_lse"]
OPERANDS = [name for name in _core.operands["attention"] if not name.endswith("_positions")]


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_kernel_that_ignores_a_parameter_is_caught_and_the_case_is_exported(bench, name):
    parameter = _core.parameters[name]
    source = f"""
        @declare(dtypes="fp32")
        def kernel(q, k, v, *, {name}, {parameter.needs}):
            if {name} is not None:
                open("given", "w").close()
            return attend(q, k, v{", causal=causal" * (parameter.needs == "causal")})
    """
    case = bench.catch(source)["case"]
    assert (bench.folder / "given").exists()
    assert case.keys() & set(parameter.fields)

    (bench.folder / "case.json").write_text(json.dumps(case))
    assert bench.execute(bench.executable, "export", "case.json", "-o", "case.safetensors").code == 0
    with safe_open(bench.folder / "case.safetensors", "np") as export:
        names = export.keys()
    assert (parameter.operand in names) == (parameter.operand in OPERANDS)


@pytest.mark.parametrize("name", sorted({*PARAMETERS, *OPERANDS}))
def test_assert_attention_takes_it_and_the_manual_names_it(bench, name):
    assert name in inspect.signature(attncheck.assert_attention).parameters
    manual = (bench.root / "docs" / "python.md").read_text()
    assert any(form.format(name) in manual for form in ("`{}`", "{}=", "{}, "))
