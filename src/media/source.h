#pragma once

// Gets the bytes of a picture or a sound that a request names. Only inline data is read unless flags allow more, since
// a URL or a path would let any client reach whatever the server can.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

inline constexpr uint64_t kMaxMediaBytes = 64 << 20;

struct MediaAccess {
  std::vector<std::string> domains;  // --allowed-media-domains
  std::string local_path;            // --allowed-local-media-path
};

// `url` is data:, http:, https: or file:.
std::string read_media(std::string_view url, const MediaAccess& access);

// Either alphabet, with or without padding and line breaks.
std::string decode_base64(std::string_view text);
std::string encode_base64(std::string_view bytes);

// The part of read_media() for HTTP. Each redirect must stay among the domains.
std::string fetch_media(const std::string& url, const std::vector<std::string>& domains);

}  // namespace nybble
