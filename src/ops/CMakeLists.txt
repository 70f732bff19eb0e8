nybble_layer(ops SOURCES linear.cpp ranks.cpp selection.cpp tile_table.cpp USES nybble_formats)
nybble_embed_file(nybble_ops shipped_tiles.json)
