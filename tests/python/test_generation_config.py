"""Each field of transformers' GenerationConfig is applied, refused by name, or has no bearing on the tokens."""

import json

import pytest
from reciters import reciter
from serving import Server
from tokenizers import Tokenizer

APPLIED = """
    bad_words_ids do_sample eos_token_id max_new_tokens min_new_tokens min_p repetition_penalty stop_strings
    suppress_tokens temperature top_k top_p
"""
REFUSED = """
    begin_suppress_tokens constraints dola_layers encoder_no_repeat_ngram_size encoder_repetition_penalty epsilon_cutoff
    eta_cutoff exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id guidance_scale
    min_length no_repeat_ngram_size num_beams penalty_alpha sequence_bias token_healing top_h typical_p
    watermarking_config
"""
HARMLESS = {
    "limits of transformers' own loop, which vLLM ignores too": "max_length max_time num_return_sequences",
    "of beam search": "diversity_penalty early_stopping length_penalty num_beam_groups",
    "of drafts": """
        assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight assistant_lookbehind is_assistant
        max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule prompt_lookup_num_tokens
        speculation_type target_lookbehind use_mtp
    """,
    "how it runs, or what it returns": """
        _from_model_config bos_token_id cache_config cache_implementation compile_config continuous_batching_config
        decoder_start_token_id disable_compile low_memory max_cache_len output_attentions output_hidden_states
        output_logits output_scores pad_token_id prefill_chunk_size remove_invalid_values renormalize_logits
        return_dict_in_generate transformers_version use_cache
    """,
}
SCRIPT = ["<reply>", "One.", "Two.", "Three.", "Four.", "<end>", "Overrun."]
HELLO = [{"role": "user", "content": "Count."}]


@pytest.fixture
def model(tmp_path):
    return reciter(tmp_path, SCRIPT, "{{ messages[0].content }}<reply>", ["<reply>", "<end>"])


def id_of(model, token):
    return Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id(token)


def configure(model, **fields):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": id_of(model, "<end>")} | fields))


def answers(nybble, model, requests, *flags):
    with Server(nybble, model, "--device", "cpu", "--threads", 1, *flags) as server:
        replies = [server.json("/v1/chat/completions", {"messages": HELLO} | fields) for fields in requests]
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def test_every_field_has_one_verdict():
    from transformers import GenerationConfig

    declared = set(vars(GenerationConfig())) - {"_commit_hash"}
    assert sorted(" ".join([APPLIED, REFUSED, *HARMLESS.values()]).split()) == sorted(declared)


def test_other_ways_to_decode_are_refused_by_name(nybble, model):
    for name, value in [*((name, 2) for name in REFUSED.split()), ("bad_words_ids", [[1, 2]])]:
        configure(model, **{name: value})
        assert name in nybble("run", model, "Count.", status=1).stderr
    assert "bad_words_ids" in nybble("serve", model, "--port", 0, status=1).stderr
    assert nybble("run", model, "Count.", "--generation-config", "vllm").stdout == "One.Two.Three.Four.\n"


def test_a_file_with_all_the_old_defaults_runs(nybble, model):
    from transformers import GenerationConfig

    configure(model, **GenerationConfig._get_default_generation_params())
    assert nybble("run", model, "Count.").stdout == "One.Two.Three.Four.\n"


def test_max_new_tokens_is_a_default_from_the_model_and_a_cap_from_the_operator(nybble, model):
    configure(model, max_new_tokens=2)
    requests = [{}, {"max_tokens": 3}, {"min_tokens": 3}]
    assert answers(nybble, model, requests) == ["One.Two.", "One.Two.Three.", "One.Two.Three."]
    assert answers(nybble, model, requests[:2], "--override-generation-config.max_new_tokens", 1) == ["One."] * 2
    assert answers(nybble, model, requests[:2], "--generation-config", model) == ["One.Two."] * 2
    assert nybble("run", model, "Count.").stdout == "One.Two.\n"
    assert nybble("run", model, "Count.", "--max-tokens", 3).stdout == "One.Two.Three.\n"


def test_stops_bans_and_lengths_apply(nybble, model):
    configure(model, stop_strings=["Three"])
    assert answers(nybble, model, [{}, {"stop": "Two"}]) == ["One.Two.", "One."]
    assert nybble("run", model, "Count.").stdout == "One.Two.\n"

    boosted = {"temperature": 0, "max_tokens": 2, "logit_bias": {id_of(model, "Four."): 5}}
    for ban in [{"suppress_tokens": [id_of(model, "Two.")]}, {"bad_words_ids": [[id_of(model, "Two.")]]}]:
        configure(model, **ban)
        assert answers(nybble, model, [boosted]) == ["One.Four."]

    configure(model, min_new_tokens=5)
    assert answers(nybble, model, [boosted | {"max_tokens": 5}, boosted]) == ["One.Two.Three.Four.Four.", "One.Two."]


def test_do_sample_false_is_greedy_unless_someone_gives_a_temperature(nybble, model):
    configure(model, do_sample=False, temperature=100, max_new_tokens=4)
    greedy, hot = answers(nybble, model, [{}, {"temperature": 100}])
    assert greedy == "One.Two.Three.Four." != hot
    assert answers(nybble, model, [{}], "--override-generation-config.temperature", 100) != [greedy]


def test_overrides_name_end_tokens(nybble, model):
    configure(model)
    end = json.dumps({"eos_token_id": id_of(model, "Three.")})
    for flag in ["--override-generation-config", "--hf-overrides"]:
        assert answers(nybble, model, [{}], flag, end) == ["One.Two."]
    assert nybble("run", model, "Count.", "--hf-overrides", end).stdout == "One.Two.\n"
