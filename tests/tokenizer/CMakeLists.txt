nybble_test(tokenizer SOURCES text_stream_test.cpp tokenizer_test.cpp USES nybble_text)

add_executable(tokenizer_driver driver.cpp)
target_compile_options(tokenizer_driver PRIVATE -O1)
target_link_libraries(tokenizer_driver PRIVATE nybble_compile_flags nybble_text)
