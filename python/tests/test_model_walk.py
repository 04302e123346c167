"""The walk of docs/bad-layer.md, on tiny random models of transformers."""

import re
import shlex
import sys

import pytest

import attncheck

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 50,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
TOKENS = torch.randint(1, 50, (3, 24), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(24) >= torch.tensor([[0], [20], [21]])).long()


def tiny(kind, implementation, dtype=torch.bfloat16, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | more)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation, dtype=dtype
    ).eval()


def attention_in(calls):
    return [call for call in calls if call.op == "attention"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_its_own_attention_passes_in_prefill_in_decoding_and_in_training(implementation, dtype):
    model = tiny("llama", implementation, dtype)

    def run():
        model.zero_grad()
        decoded = model.generate(TOKENS, attention_mask=PADDING, max_new_tokens=3, do_sample=False)
        model(TOKENS, labels=TOKENS).loss.backward()
        return decoded, model.model.embed_tokens.weight.grad.clone()

    plain = run()
    with attncheck.watch(quiet=True) as calls:
        assert all(map(torch.equal, run(), plain))
    assert calls.passed, calls
    seen = attention_in(calls)
    assert [call.name for call in seen] == [f"model.layers.{layer}.self_attn" for layer in range(3)] * 4
    assert all("dk" in call.errors for call in seen[-3:])
    assert "__getitem__" not in vars(transformers.AttentionInterface)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_windows_softcaps_and_sinks_are_read(kind, options):
    model = tiny(kind, "eager", torch.float32, **options)
    with attncheck.watch(quiet=True) as calls:
        model.generate(TOKENS[:1], max_new_tokens=2, do_sample=False)
    assert calls.passed, calls
    assert ("softcap=2" if kind == "gemma2" else "sinks") in attention_in(calls)[0].description


def registered(name, function):
    transformers.AttentionInterface.register(name, function)
    return name


def test_the_manuals_walk(bench, monkeypatch, capsys):
    page = (bench.root / "docs" / "bad-layer.md").read_text()
    kernel, _, swap, watch, watched, command, replayed = re.findall(r"```\w*\n(.*?)```", page, re.DOTALL)[:7]
    bench.write(kernel, "fast.py", prelude="")
    monkeypatch.chdir(bench.folder)
    monkeypatch.syspath_prepend(bench.folder)
    names = {"model": tiny("llama", "sdpa", num_hidden_layers=19), "tokens": TOKENS[:1]}
    exec(swap + watch, names)
    assert [call.name for call in names["calls"].failed] == ["model.layers.17.self_attn"]
    assert len(names["calls"]) == 19
    printed = capsys.readouterr().out
    cause, advice = (line for line in watched.splitlines() if "scores are" in line or "replay" in line)
    assert cause in printed
    assert advice in printed
    assert cause in replayed

    finding = bench.command(*shlex.split(command)[1:]).finding
    assert finding["case"]["kv_len"] <= 3
    assert finding["cause"] == cause.strip()
    assert "generated_case" in finding
    for report in ("report", "watched"):
        assert {path.suffix for path in (bench.folder / report).rglob("*.*")} <= {
            ".json",
            ".html",
            ".xml",
            ".md",
        }


def test_a_mistake_in_the_code_around_a_right_kernel_is_told_apart():
    @attncheck.attention(gqa=True)
    def right(q, k, v, *, causal):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    def forgets_the_mask(module, q, k, v, mask, **_):
        return right(q, k, v, causal=True).transpose(1, 2), None

    transformers.AttentionMaskInterface.register("glue", transformers.AttentionMaskInterface()["sdpa"])
    model = tiny("llama", registered("glue", forgets_the_mask))
    with torch.no_grad(), attncheck.watch(quiet=True) as calls:
        model(TOKENS, attention_mask=PADDING)
    assert len(calls.failed) == 3
    assert "The mask is ignored, and a plain causal mask" in calls.failed[0].cause
    assert "right is right on what it was given" in calls.failed[0].diagnosis


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "cohere", "glm"])
def test_its_own_rope_passes_and_a_replacement_that_turns_back_fails(kind, monkeypatch):
    model = tiny(kind, "sdpa")
    module = sys.modules[type(model).__module__]
    own = module.apply_rotary_pos_emb
    with attncheck.watch(quiet=True) as calls:
        model(TOKENS, labels=TOKENS).loss.backward()
    assert module.apply_rotary_pos_emb is own
    assert [(call.passed, "dk" in call.errors) for call in calls.own_rope] == [(True, True)] * 3
    assert len(calls) == 3

    def swapped(q, k, cos, sin):
        return own(q, k, cos, -sin)

    monkeypatch.setattr(module, "apply_rotary_pos_emb", swapped)
    with torch.no_grad(), attncheck.watch(quiet=True) as calls:
        model(TOKENS)
    assert [(call.function, call.cause) for call in calls.failed] == [
        ("swapped", "The pairs turn the wrong way.")
    ] * 3
