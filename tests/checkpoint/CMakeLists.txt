nybble_test(checkpoint SOURCES skip_list_test.cpp stored_weights_test.cpp USES nybble_checkpoint)
