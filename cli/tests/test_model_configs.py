"""--model, on configs as Hugging Face saves them."""

import json

import pytest

LLAMA = {
    "model_type": "llama",
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
}
PLAIN = "heads=9 kv_heads=3 head_dim=64 causal rotary_dim=64 theta=100000"
WINDOWED = {
    **LLAMA,
    "model_type": "gpt_oss",
    "head_dim": 16,
    "sliding_window": 24,
    "attn_logit_softcapping": 30,
}
CONFIGS = {
    "plain": (LLAMA, PLAIN),
    "nulls": (
        {**LLAMA, **dict.fromkeys(["head_dim", "sliding_window", "rope_scaling", "text_config"])},
        PLAIN,
    ),
    "no KV heads": ({**LLAMA, "num_key_value_heads": None}, "heads=9 kv_heads=9"),
    "a window that is off": ({**LLAMA, "sliding_window": 4096, "use_sliding_window": False}, PLAIN),
    "Python's infinity": ({**LLAMA, "time_step_limit": [0, float("inf")]}, PLAIN),
    "nested": ({"num_attention_heads": 2, "vision_config": {"num_heads": 16}, "text_config": LLAMA}, PLAIN),
    "nested twice": ({"thinker_config": {"text_config": LLAMA}}, PLAIN),
    "nested without its class's defaults": (
        {"text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}},
        "heads=8 kv_heads=4 head_dim=256 causal window_left=1023 scale=0.0625",
    ),
    "sinks": (WINDOWED, "head_dim=16 causal window_left=23 softcap=30 sinks"),
    "latent": (
        {**LLAMA, "head_dim": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        "head_dim=192 v_head_dim=128 causal rotary_dim=64",
    ),
    "rope_parameters": (
        {**LLAMA, "rope_parameters": {"rope_theta": 5e5, "partial_rotary_factor": 0.25}},
        "rotary_dim=16 theta=500000",
    ),
    "GPT-2": (
        {"model_type": "gpt2", "n_head": 12, "n_embd": 768},
        "heads=12 kv_heads=12 head_dim=64 causal\n",
    ),
    "BERT": ({"model_type": "bert", "num_attention_heads": 12, "hidden_size": 768}, "head_dim=64\n"),
}


def write(attncheck, config, encoding="utf-8"):
    text = config if isinstance(config, str) else json.dumps(config, indent=2)
    (attncheck.folder / "config.json").write_text(text, encoding, newline="\r\n")
    return "config.json"


def cases_of(attncheck, kernel, config, *options):
    run = attncheck("generate", kernel, "--model", write(attncheck, config), "--cases", 150, *options)
    return [json.loads(line) for line in run.out.splitlines()]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_is_read(attncheck, name):
    config, words = CONFIGS[name]
    write(attncheck, config, "utf-8-sig")
    run = attncheck("fuzz", "cpu", "--model", ".", "--cases", 1, "--seed", 0, "--jobs", 1)
    assert words in run.out, run.out + run.err


def test_cases_keep_the_models_shapes_and_reach_past_its_window(attncheck):
    layers = {
        "layer_types": ["sliding_attention", "full_attention"],
        "per_layer_config": {"1": {"head_dim": 32}},
    }
    cases = cases_of(attncheck, "cpu", WINDOWED | layers, "--where", "op=attention")
    assert {(case["heads"], case["kv_heads"]) for case in cases} == {(9, 3), (3, 1)}
    assert {(case["head_dim"], case.get("window_left")) for case in cases} == {
        (16, 23),
        (16, None),
        (32, None),
    }
    assert all(case["softcap"] == 30 and "sinks" in case for case in cases)
    assert any(case["kv_len"] > 24 and case["q_len"] == 1 and "window_left" in case for case in cases)


def test_rope_on_q_and_k_gets_the_models_angles(attncheck):
    cases = cases_of(attncheck, "cpu-rope-qk", LLAMA | {"partial_rotary_factor": 0.5})
    assert {(case["head_dim"], case["rotary_dim"]) for case in cases} == {(64, 32)}
    assert {case["theta"] for case in cases if "theta" in case} == {100000}
    assert max(case.get("max_position", 0) for case in cases) == 8192


def test_a_gate_passes_a_right_kernel_and_finds_a_fault(attncheck):
    options = ("--model", write(attncheck, WINDOWED), "--cases", 40, "--jobs", 1)
    assert attncheck("gate", "cpu", *options).code == 0
    run = attncheck("gate", "fault:window-too-wide", *options, "--fail-fast")
    assert (run.code, "one too wide" in run.out) == (1, True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (json.dumps(LLAMA)[:50], "not valid JSON"),
        ([LLAMA], "must be a JSON object"),
        ({"model_type": "mamba", "hidden_size": 64}, "it gives no num_attention_heads"),
        (LLAMA | {"num_key_value_heads": 2}, "9 heads are no multiple of its 2 KV heads"),
        (LLAMA | {"hidden_size": 577}, "9 heads do not divide a hidden_size of 577"),
        (LLAMA | {"head_dim": "64"}, "head_dim must be a whole number"),
        (LLAMA | {"head_dim": 2**20}, "its head dim is larger than 1024"),
    ],
)
def test_a_config_that_makes_no_sense_is_refused(attncheck, config, message):
    run = attncheck("gate", "cpu", "--model", write(attncheck, config))
    assert run.code == 2
    assert "config.json" in run.err
    assert message in run.err
