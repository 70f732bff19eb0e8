#include "checkpoint/hub/content_hash.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>

#include "base/error.h"
#include "base/strings.h"

namespace nybble::hub {

ContentHash::ContentHash(const RemoteFile& file) : etag_(ascii_lower(file.etag)), state_(nullptr, EVP_MD_CTX_free) {
  const bool is_git = etag_.size() == 40;
  if ((!is_git && etag_.size() != 64) || etag_.find('-') != std::string::npos) return;
  state_.reset(EVP_MD_CTX_new());
  if (!state_ || EVP_DigestInit_ex(state_.get(), is_git ? EVP_sha1() : EVP_sha256(), nullptr) != 1)
    fail("OpenSSL cannot hash {}", file.name);
  if (!is_git) return;
  const std::string header = fmt::format("blob {}", file.size);
  EVP_DigestUpdate(state_.get(), header.c_str(), header.size() + 1);
}

void ContentHash::add(std::string_view bytes) {
  if (state_) EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

bool ContentHash::matches() {
  if (!state_) return true;
  std::array<uint8_t, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(state_.get(), digest.data(), &length);
  return etag_ == fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + length, ""));
}

}  // namespace nybble::hub
