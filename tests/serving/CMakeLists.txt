nybble_test(serving SOURCES job_test.cpp shared_text_test.cpp USES nybble_serving)
