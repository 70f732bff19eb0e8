target_sources(nybble_checkpoint PRIVATE cache.cpp client.cpp content_hash.cpp downloader.cpp hub.cpp options.cpp)
