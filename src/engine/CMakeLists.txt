nybble_layer(engine
  SOURCES encoder_cache.cpp encoder_plan.cpp encoder_runner.cpp encoder_team.cpp sequence_media.cpp
          engine.cpp generation_config.cpp kernel_loader.cpp masks.cpp pacing.cpp padding.cpp plan.cpp rank_messages.cpp request.cpp runner.cpp
          pooling_plan.cpp scheduler.cpp sequence.cpp shortage.cpp
          speculation/model_proposer.cpp speculation/ngram_index.cpp speculation/proposer.cpp
  USES nybble_compile nybble_models nybble_ranks nybble_registry nybble_text)
set_source_files_properties(rank_messages.cpp PROPERTIES COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")
