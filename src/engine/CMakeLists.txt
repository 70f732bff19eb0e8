nybble_layer(engine
  SOURCES engine.cpp kernel_benchmark.cpp kernel_loader.cpp kv_pages.cpp memory_plan.cpp page_pool.cpp plan.cpp request.cpp
          scheduler.cpp sequence.cpp shortage.cpp tuning.cpp
          verify/bench.cpp verify/layer_checks.cpp verify/recording.cpp verify/stored_logits.cpp verify/verify.cpp
  USES nybble_models nybble_registry nybble_text)
