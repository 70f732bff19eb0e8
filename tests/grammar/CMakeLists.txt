nybble_test(grammar SOURCES reply_test.cpp schema_test.cpp USES nybble_text)

add_executable(grammar_driver driver.cpp)
target_compile_options(grammar_driver PRIVATE -O1)
target_link_libraries(grammar_driver PRIVATE nybble_compile_flags nybble_text)
