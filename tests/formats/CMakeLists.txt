nybble_test(formats SOURCES codec_test.cpp weights_test.cpp USES nybble_formats)
