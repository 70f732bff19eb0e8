nybble_test(selection SOURCES selection_test.cpp tiles_test.cpp USES nybble_cuda nybble_registry)
