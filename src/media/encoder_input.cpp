#include "media/encoder_input.h"

#include <openssl/evp.h>

#include <cstring>
#include <memory>
#include <span>

#include "base/error.h"

namespace nybble {

// SHA-256, so that nobody can make a picture that is taken for another's.
void EncoderInput::seal() {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!state || EVP_DigestInit_ex(state.get(), EVP_sha256(), nullptr) != 1) fail("OpenSSL cannot hash");
  const auto add = [&](const auto& list) { EVP_DigestUpdate(state.get(), list.data(), std::span(list).size_bytes()); };
  add(std::array{static_cast<int>(modality), rows, grid_width});
  add(pixels);
  add(features);
  std::array<uint8_t, EVP_MAX_MD_SIZE> whole{};
  EVP_DigestFinal_ex(state.get(), whole.data(), nullptr);
  std::memcpy(digest.data(), whole.data(), sizeof digest);
}

uint64_t EncoderInput::bytes() const {
  return sizeof(EncoderInput) + pixels.size() +
         4 * (features.size() + places.size() + positions.size() + spans.size() + windows.size() + order.size());
}

}  // namespace nybble
