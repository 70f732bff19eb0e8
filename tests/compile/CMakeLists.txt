nybble_test(compile SOURCES passes_test.cpp USES nybble_compile nybble_models)
