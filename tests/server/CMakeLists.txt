nybble_test(server SOURCES shared_text_test.cpp USES nybble_server)
