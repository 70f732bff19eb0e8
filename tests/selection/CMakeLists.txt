nybble_test(selection SOURCES selection_test.cpp USES nybble_registry)
