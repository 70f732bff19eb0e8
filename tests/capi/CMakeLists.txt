nybble_test(capi SOURCES capi_test.cpp USES nybble_library nybble_text)
