nybble_layer(models
  SOURCES deepseek.cpp eagle.cpp families.cpp gemma3.cpp gemma4.cpp glm.cpp gpt_oss.cpp granite.cpp llama.cpp
          minimax.cpp minimax_m2.cpp mistral.cpp muse_glimmer.cpp phi.cpp qwen.cpp qwen3_5.cpp
  USES nybble_layers)
