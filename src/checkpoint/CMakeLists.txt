nybble_layer(checkpoint
  SOURCES
    checkpoint.cpp config.cpp safetensors.cpp stored_weights.cpp tensor_store.cpp
    dialects/awq.cpp dialects/dialect.cpp dialects/quark.cpp
  USES nybble_formats
  PRIVATE_USES CURL::libcurl)

add_subdirectory(hub)
