nybble_layer(models
  SOURCES deepseek.cpp eagle.cpp families.cpp gemma.cpp gpt_oss.cpp llama.cpp minimax.cpp qwen.cpp qwen3_5.cpp
  USES nybble_layers)
