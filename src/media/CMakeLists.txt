nybble_layer(media
  SOURCES encoder_input.cpp fetch.cpp image.cpp image_codecs.cpp image_processor.cpp image_sizes.cpp processor.cpp
          resize.cpp sound.cpp sound_processor.cpp source.cpp
  USES nybble_base
  PRIVATE_USES CURL::libcurl GIF::GIF JPEG::JPEG OpenSSL::Crypto PNG::PNG PkgConfig::sndfile PkgConfig::soxr
               PkgConfig::webpdemux)
