nybble_test(reply SOURCES choose_syntax_test.cpp reply_splitter_test.cpp tool_calls_test.cpp USES nybble_text)

add_executable(split_reply split_reply.cpp)
target_compile_options(split_reply PRIVATE -O1)
target_link_libraries(split_reply PRIVATE nybble_compile_flags nybble_text)
