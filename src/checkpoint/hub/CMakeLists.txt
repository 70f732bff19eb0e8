target_sources(nybble_checkpoint PRIVATE cache.cpp client.cpp hub.cpp options.cpp)
