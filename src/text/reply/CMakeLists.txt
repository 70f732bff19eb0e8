target_sources(nybble_text PRIVATE end_tokens.cpp harmony.cpp reply_splitter.cpp think_tags.cpp)
