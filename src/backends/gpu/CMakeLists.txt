nybble_layer(gpu SOURCES portable_kernel.cpp USES nybble_ops)
