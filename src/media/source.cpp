#include "media/source.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

std::string read_inline(std::string_view url) {
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos || !ascii_lower(url.substr(0, comma)).ends_with(";base64"))
    fail("a data URL must be data:TYPE;base64,DATA");
  return decode_base64(url.substr(comma + 1));
}

std::string without_percent_escapes(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t code = 0;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(&text[i + 1], &text[i + 1] + 2, code, 16).ptr == &text[i + 1] + 2;
    plain += is_escape ? static_cast<char>(code) : text[i];
    if (is_escape) i += 2;
  }
  return plain;
}

// Links are followed first. A file outside gets the same answer as one that is not there.
std::string read_local(std::string_view name, const std::string& allowed) {
  if (allowed.empty()) fail("a file on the server is read only under --allowed-local-media-path; send the data inline");
  if (name.starts_with("localhost/")) name.remove_prefix(name.find('/'));
  std::error_code no_folder;
  std::error_code error;
  const fs::path folder = fs::canonical(allowed, no_folder);
  const fs::path file = fs::canonical(without_percent_escapes(name), error);
  if (no_folder || error || std::ranges::mismatch(folder, file).in1 != folder.end() ||
      !fs::is_regular_file(file, error)) {
    fail("there is no such file under --allowed-local-media-path");
  }
  if (fs::file_size(file, error) > kMaxMediaBytes) fail("the file is larger than {} MiB", kMaxMediaBytes >> 20);
  return read_file(file);
}

}  // namespace

std::string encode_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()), static_cast<int>(bytes.size())));
  return text;
}

std::string decode_base64(std::string_view text) {
  static constexpr uint8_t kSkipped = 64;
  static constexpr uint8_t kWrong = 65;
  static constexpr auto kValues = [] {
    std::array<uint8_t, 256> values{};
    values.fill(kWrong);
    uint8_t next = 0;
    for (const uint8_t digit : std::string_view("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"))
      values[digit] = next++;
    values['-'] = values['+'];
    values['_'] = values['/'];
    for (const uint8_t space : std::string_view(" \t\r\n")) values[space] = kSkipped;
    return values;
  }();
  text = text.substr(0, text.find_last_not_of("= \t\r\n") + 1);
  std::string bytes(text.size() / 4 * 3 + 2, '\0');
  char* next = bytes.data();
  uint32_t held = 0;
  int bits = 0;
  for (const uint8_t digit : text) {
    if (kValues[digit] == kWrong) fail("the data is not base64");
    if (kValues[digit] == kSkipped) continue;
    held = held << 6 | kValues[digit];
    bits += 6;
    if (bits < 8) continue;
    bits -= 8;
    *next++ = static_cast<char>(held >> bits);
  }
  bytes.resize(next - bytes.data());
  return bytes;
}

std::string read_media(std::string_view url, const MediaAccess& access) {
  const std::string start = ascii_lower(url.substr(0, 8));
  if (start.starts_with("data:")) return read_inline(url);
  if (start.starts_with("file://")) return read_local(url.substr(7), access.local_path);
  if (start.starts_with("http://") || start.starts_with("https://"))
    return fetch_media(std::string(url), access.domains);
  fail(
      "the URL must start with data:, or with http(s):// under --allowed-media-domains, or with file:// under "
      "--allowed-local-media-path");
}

}  // namespace nybble
