nybble_layer(text USES nybble_base PRIVATE_USES PkgConfig::pcre2 PkgConfig::utf8proc)

add_subdirectory(tokenizer)
add_subdirectory(template)
add_subdirectory(reply)
add_subdirectory(grammar)
