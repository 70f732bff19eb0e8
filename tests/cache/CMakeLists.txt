nybble_test(cache SOURCES kv_pages_test.cpp state_slots_test.cpp USES nybble_cache)
