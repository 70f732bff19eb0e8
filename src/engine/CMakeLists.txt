nybble_layer(engine
  SOURCES engine.cpp generation_config.cpp kernel_benchmark.cpp kernel_loader.cpp masks.cpp
          plan.cpp rank_messages.cpp request.cpp runner.cpp scheduler.cpp sequence.cpp shortage.cpp tuning.cpp
          speculation/model_proposer.cpp speculation/ngram_index.cpp speculation/proposer.cpp
          verify/bench.cpp verify/layer_checks.cpp verify/op_checks.cpp verify/recording.cpp verify/stored_logits.cpp verify/verify.cpp
  USES nybble_compile nybble_models nybble_ranks nybble_registry nybble_text)
set_source_files_properties(rank_messages.cpp PROPERTIES COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")
