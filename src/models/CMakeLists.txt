nybble_layer(models
  SOURCES deepseek.cpp deepseek_v32.cpp deepseek_v4.cpp eagle.cpp families.cpp gemma3.cpp gemma4.cpp glm.cpp
          glm5_flash.cpp gpt_oss.cpp granite.cpp llama.cpp llama4.cpp minimax.cpp minimax_m2.cpp mistral.cpp
          muse_glimmer.cpp nemotron_h.cpp phi.cpp qwen.cpp qwen3_5.cpp qwen4_exp.cpp
          gemma4_vision.cpp kimi_vision.cpp minimax_vision.cpp omni_audio.cpp qwen_vision.cpp siglip.cpp
  USES nybble_layers)
