"""The verdict on each field of vLLM's and SGLang's requests."""

OBEYED = """
    add_generation_prompt add_special_tokens allowed_token_ids bad_words cache_salt chat_template_kwargs choice
    continue_final_message documents ebnf echo extra_key frequency_penalty grammar ignore_eos include include_reasoning
    include_stop_str_in_output input input_ids instructions json json_object json_schema logit_bias logprob_start_len
    logprob_token_ids logprobs max_completion_tokens max_new_tokens max_output_tokens max_thinking_tokens max_tokens
    messages min_new_tokens min_p min_tokens mm_processor_kwargs model n no_stop_trim parallel_tool_calls
    presence_penalty
    previous_response_id prompt prompt_logprobs reasoning reasoning_effort regex repetition_detection repetition_penalty
    request_id response_format return_logprob return_prompt_text return_text_in_logprobs return_token_ids
    return_tokens_as_token_ids rid sampling_params sampling_seed seed skip_special_tokens stop stop_token_ids store
    stream stream_interval stream_options structural_tag structured_outputs temperature text thinking_token_budget
    tool_choice tools top_k top_logprobs top_p truncate_prompt_tokens truncation truncation_side
"""

# Unless the value is null, false, zero or empty.
REFUSED = """
    audio_data background beam_width bidir_prefix_len bootstrap_host chat_template custom_logit_processor custom_params
    decision_layout disable_any_whitespace ec_transfer_params enable_response_messages image_data input_embeds
    kv_transfer_params lora_id lora_path multi_item_delimiter_indices positional_embed_overrides previous_input_messages
    priority prompt_embeds require_reasoning return_bytes return_entropy return_flat_raw_output_top_logprobs
    return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs
    return_flat_raw_top_logprobs_b64 return_hidden_states return_indexer_topk return_prompt_token_ids
    return_routed_experts return_sampling_mask return_weight_versions sampling_logprobs_mode session_params stop_regex
    suffix token_ids_logprob token_ids_logprob_rows token_indices_to_pool top_logprobs_num use_beam_search video_data
    vllm_xargs watermark watermarking whitespace_pattern
"""

HARMLESS = {
    "labels the request, or routes it among servers": """
        conversation_id custom_labels disagg_prefill_dp_rank external_trace_header kv_hints log_metrics metadata no_logs
        prompt_cache_key prompt_cache_options prompt_cache_retention routed_dp_rank routing_key safety_identifier
        service_tier session_id user
    """,
    "qualifies something that is refused": """
        bootstrap_pair_key bootstrap_port bootstrap_room decode_tp_size ebnf_full_assistant encoder_handoff encoder_urls
        image_max_dynamic_patch images_config length_penalty max_dynamic_patch max_tool_calls media_io_kwargs
        min_dynamic_patch mm_content_hashes mm_hashes mm_routing_labels modalities
        routed_experts_prompt_start routed_experts_start_len use_audio_in_video video_config video_max_dynamic_patch
    """,
    "has no effect on these routes in vLLM either": """
        disable_additional_properties mm_payload return_mm_kwargs return_token_offsets spaces_between_special_tokens
    """,
    "is SGLang's own bookkeeping": """
        http_worker_ipc is_normalized need_wait_for_mm_inputs num_items_assigned received_time stop_regex_max_len
        stop_regex_strs stop_str_max_len stop_strs
    """,
}
