// Decodes files for test_media_files.py, which holds the results against Pillow's and against the sounds that it wrote.

#include <cstdio>
#include <string>

#include "base/error.h"
#include "base/files.h"
#include "media/sound.h"

namespace nybble {
namespace {

void print_bytes(const auto& list) { std::fwrite(list.data(), sizeof list[0], list.size(), stdout); }

void decode(const std::vector<std::string>& words) {
  constexpr int kRate = 16000;
  constexpr int kMaxSeconds = 5;
  const std::string file = read_file(words.at(1));
  const auto any_memory = [](uint64_t) {};
  if (words.at(0) == "sound") return print_bytes(decode_sound(file, kRate, kMaxSeconds, any_memory));
  Image image = decode_image(file, any_memory);
  if (words.size() > 2) {
    image = resize(std::move(image), {std::stoi(words.at(2)), std::stoi(words.at(3))},
                   static_cast<Filter>(std::stoi(words.at(4))));
  }
  print_bytes(std::vector{image.size.height, image.size.width});
  print_bytes(image.rgb);
}

}  // namespace
}  // namespace nybble

// media_driver sound FILE, or media_driver image FILE [HEIGHT WIDTH FILTER]
int main(int count, char** words) {
  try {
    nybble::decode({words + 1, words + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
