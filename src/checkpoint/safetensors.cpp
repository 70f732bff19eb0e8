#include "checkpoint/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"

namespace nybble {
namespace {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::string_view header_of(const MappedFile& file, const std::string& path) {
  const std::span<const uint8_t> bytes = file.bytes();
  file.fetch(bytes.first(std::min<size_t>(bytes.size(), 1)));
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (text.starts_with("version https://git-lfs")) fail("{} is a Git LFS pointer; run `git lfs pull`", path);
  uint64_t length = 0;
  if (text.size() < sizeof length) fail("{} is truncated: it has only {} bytes", path, text.size());
  memcpy(&length, text.data(), sizeof length);
  if (length > kMaxHeaderBytes) fail("{} is not a safetensors file: it starts with no header length", path);
  if (length > text.size() - sizeof length) fail("{} is truncated: it ends inside its header", path);
  file.fetch(bytes.subspan(sizeof length, length));
  return text.substr(sizeof length, length);
}

}  // namespace

int dtype_bits(const std::string& dtype) {
  static const std::map<std::string, int> kBits = {
      {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6},     {"BOOL", 8},        {"U8", 8},      {"I8", 8},
      {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8}, {"U16", 16},
      {"I16", 16},    {"F16", 16},    {"BF16", 16},       {"U32", 32},        {"I32", 32},    {"F32", 32},
      {"U64", 64},    {"I64", 64},    {"F64", 64},        {"C64", 64}};
  const auto found = kBits.find(dtype);
  return found == kBits.end() ? 0 : found->second;
}

std::optional<Element> Tensor::wide_float() const {
  if (dtype == "F32") return Element::kF32;
  if (dtype == "F16") return Element::kF16;
  if (dtype == "BF16") return Element::kBF16;
  return std::nullopt;
}

std::vector<Tensor> read_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  const std::string_view header = header_of(*file, path.string());
  const std::span<const uint8_t> data = file->bytes().subspan(sizeof(uint64_t) + header.size());

  std::vector<Tensor> tensors;
  for (const auto& [name, entry] : Setting::parse(header, "the header of " + path.string()).entries()) {
    if (name == "__metadata__") continue;
    Tensor tensor{name, entry["dtype"].as<std::string>(), {}, {}, file};
    int64_t bits = dtype_bits(tensor.dtype);
    if (bits == 0) entry["dtype"].reject(fmt::format("is the unknown type {}", tensor.dtype));
    for (const Setting& extent : entry["shape"].items()) {
      tensor.shape.push_back(extent.as<int64_t>());
      if (tensor.shape.back() < 0 || __builtin_mul_overflow(bits, tensor.shape.back(), &bits))
        extent.reject("is out of range");
    }
    const std::vector<Setting> offsets = entry["data_offsets"].items();
    if (offsets.size() != 2) entry["data_offsets"].reject("must be two numbers");
    const auto begin = offsets[0].as<int64_t>();
    const auto end = offsets[1].as<int64_t>();
    if (begin < 0 || end < begin || bits % 8 != 0 || end - begin != bits / 8) {
      entry.reject(fmt::format("is {} {}, which does not fill bytes {} to {}", tensor.dtype, to_string(tensor.shape),
                               begin, end));
    }
    if (end > std::ssize(data)) {
      fail("{} is truncated: tensor {} ends {} bytes past the end of the file", path.string(), name,
           end - std::ssize(data));
    }
    tensor.bytes = data.subspan(begin, end - begin);
    tensors.push_back(std::move(tensor));
  }

  std::ranges::sort(tensors, {},
                    [](const Tensor& tensor) { return std::pair(tensor.bytes.data(), tensor.bytes.size()); });
  for (size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i].bytes.data() < tensors[i - 1].bytes.data() + tensors[i - 1].bytes.size()) {
      fail("{} is damaged: tensors {} and {} overlap", path.string(), tensors[i - 1].name, tensors[i].name);
    }
  }
  return tensors;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace nybble
