nybble_layer(ops SOURCES linear.cpp selection.cpp USES nybble_formats)
