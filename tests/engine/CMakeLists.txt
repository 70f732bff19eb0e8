nybble_test(engine SOURCES engine_test.cpp kv_pages_test.cpp verify_test.cpp USES nybble_engine test_rig)
