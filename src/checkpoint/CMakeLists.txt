nybble_layer(checkpoint
  SOURCES
    checkpoint.cpp config.cpp fetcher.cpp overrides.cpp peft.cpp pooling.cpp safetensors.cpp stacked_experts.cpp
    stored_kv_scales.cpp stored_weights.cpp tensor_store.cpp
    dialects/auto_round.cpp dialects/auto_round_rotations.cpp dialects/awq.cpp dialects/compressed_tensors.cpp
    dialects/compressed_tensors_transforms.cpp dialects/dialect.cpp dialects/fbgemm.cpp dialects/fields.cpp
    dialects/fp8.cpp
    dialects/gptq.cpp dialects/layer_overrides.cpp dialects/modelopt.cpp dialects/module_reader.cpp dialects/mxfp4.cpp
    dialects/names.cpp dialects/producer_fields.cpp dialects/quark.cpp dialects/quark_rotations.cpp
    dialects/skip_list.cpp dialects/word_layouts.cpp
    export/choices.cpp export/companions.cpp export/export.cpp export/safetensors_writer.cpp export/spelling.cpp
    export/stacks.cpp
  USES nybble_formats
  PRIVATE_USES CURL::libcurl OpenSSL::Crypto PkgConfig::pcre2)

add_subdirectory(hub)
