nybble_layer(models
  SOURCES
    block.cpp config_check.cpp decoder.cpp gated_mlp.cpp latent_attention.cpp mixture.cpp model.cpp projection.cpp
    rope.cpp self_attention.cpp shares.cpp stack.cpp
    deepseek.cpp drafters.cpp families.cpp gpt_oss.cpp llama.cpp minimax.cpp qwen.cpp
  USES nybble_checkpoint nybble_ops)
