#pragma once

// Checks a download against its etag as the bytes arrive. cache.cpp keeps a file only if it matches.

#include <cstdint>
#include <memory>
#include <string_view>

#include "checkpoint/hub/client.h"

struct evp_md_ctx_st;

namespace nybble::hub {

// The hub's etag is the SHA-256 of a large file, and git's hash of a small one. Any other etag matches everything.
class ContentHash {
 public:
  explicit ContentHash(const RemoteFile& file);

  void add(std::string_view bytes);
  uint64_t size() const { return size_; }
  // Call it once.
  bool matches();

 private:
  std::string etag_;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
  uint64_t size_ = 0;
};

}  // namespace nybble::hub
