target_sources(nybble_checkpoint PRIVATE cache.cpp client.cpp content_hash.cpp hub.cpp options.cpp)
