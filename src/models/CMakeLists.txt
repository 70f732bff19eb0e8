nybble_layer(models
  SOURCES decoder.cpp families.cpp gated_mlp.cpp llama.cpp model.cpp projection.cpp qwen.cpp rope.cpp self_attention.cpp
  USES nybble_checkpoint nybble_ops)
