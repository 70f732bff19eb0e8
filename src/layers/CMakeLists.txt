nybble_layer(layers
  SOURCES attention.cpp config_check.cpp decoder.cpp delta_net.cpp drafters.cpp encoder.cpp gated_streams.cpp
          gemma4_attention.cpp gemma_blocks.cpp hyper_connections.cpp indexer.cpp kimi_delta.cpp mamba.cpp
          media_rows.cpp mla.cpp mlp.cpp moe.cpp ngrams.cpp pooled_attention.cpp rope.cpp sparse_gqa.cpp
          gemma4_encoder.cpp vision.cpp
  USES nybble_checkpoint nybble_media nybble_ops)
