nybble_test(options SOURCES serve_flags_test.cpp serve_syntax_test.cpp site_filter_test.cpp
            USES nybble_cli nybble_options nybble_server)
