nybble_test(serving SOURCES shared_text_test.cpp USES nybble_serving)
