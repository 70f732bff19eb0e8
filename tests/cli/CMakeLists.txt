nybble_test(cli SOURCES serve_flags_test.cpp serve_syntax_test.cpp USES nybble_cli nybble_engine nybble_server)
