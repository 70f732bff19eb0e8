nybble_layer(embed SOURCES hosted_engine.cpp kernel_set.cpp layer_ops.cpp offline.cpp USES nybble_options nybble_protocols)
