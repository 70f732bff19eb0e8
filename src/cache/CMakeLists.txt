nybble_layer(cache SOURCES kv_pages.cpp page_pool.cpp state_slots.cpp USES nybble_ops)
