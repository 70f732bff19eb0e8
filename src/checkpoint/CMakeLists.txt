nybble_layer(checkpoint USES nybble_base PRIVATE_USES CURL::libcurl)

add_subdirectory(hub)
