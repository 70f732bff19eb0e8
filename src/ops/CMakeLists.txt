nybble_layer(ops SOURCES linear.cpp selection.cpp tile_table.cpp USES nybble_formats)
nybble_embed(nybble_ops shipped_tiles.json)
