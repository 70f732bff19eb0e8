// A whole file, or if it starts as JSON, a header that gets a length and some data.

#include "checkpoint/safetensors.h"

#include "checkpoint/stored_weights.h"
#include "fuzz/target.h"
#include "support/scratch_folder.h"

void nybble::fuzz::run(std::string_view input) {
  static const test::ScratchFolder kFolder;
  std::string content(input);
  if (input.starts_with('{')) {
    const uint64_t length = input.size();
    content = std::string(reinterpret_cast<const char*>(&length), sizeof length) + content + std::string(4096, 'x');
  }
  for (const Tensor& tensor : read_safetensors(kFolder.write("model.safetensors", content))) {
    const std::span<const uint8_t> file = tensor.file->bytes();
    require(
        tensor.bytes.data() >= file.data() && tensor.bytes.data() + tensor.bytes.size() <= file.data() + file.size(),
        "a tensor lies inside its file");
    if (tensor.wide_float()) read_numbers(tensor);
  }
}
