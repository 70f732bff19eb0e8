// Changes one value of a document, since most changes of bytes end at the JSON parser.

#include <random>

#include "base/error.h"
#include "base/json_value.h"

// NOLINTBEGIN(readability-identifier-naming): libFuzzer names them.
extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t most);
extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed);
// NOLINTEND(readability-identifier-naming)

namespace {

using nybble::Json;

void collect(Json& value, std::vector<Json*>& nodes) {
  nodes.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& child : value) collect(child, nodes);
}

std::string mutated(std::string text) {
  const size_t size = text.size();
  text.resize(size + 64);
  text.resize(LLVMFuzzerMutate(text.data(), size, text.size()));
  return text;
}

void mutate(Json& document, std::minstd_rand& random) {
  static const Json kOdd =
      Json::parse(R"([null, true, false, 0, 1, -1, 2, 3, 7, 16, 31, 32, 33, 64, 128, 255, 1024, 65536,
      16777216, 2147483647, 2147483648, -2147483648, 9223372036854775807, 18446744073709551615, 0.5, 1e-45, 1e39, 1e308,
      -1e308, "", "a", "\u0000", "😀", [], {}, [0], [[]], [""], {"": null}])");
  std::vector<Json*> nodes;
  collect(document, nodes);
  Json& node = *nodes[random() % nodes.size()];
  Json other = random() % 2 == 0 ? kOdd[random() % kOdd.size()] : *nodes[random() % nodes.size()];
  if (random() % 4 == 0 || node.is_null() || node.is_boolean()) {
    node = std::move(other);
  } else if (node.is_string()) {
    node = mutated(node);
  } else if (node.is_number()) {
    node =
        random() % 2 == 0 ? kOdd[3 + random() % 26] : Json(node.get<double>() * (1 + random() % 4) / 2 + random() % 2);
  } else if (!node.empty() && random() % 3 == 0) {
    node.erase(std::next(node.begin(), random() % node.size()));
  } else if (node.is_array()) {
    node.push_back(std::move(other));
  } else {
    // An empty key grows into a word of the dictionary.
    std::string key = random() % 2 == 0 || node.empty() ? "" : std::next(node.begin(), random() % node.size()).key();
    node[mutated(std::move(key))] = std::move(other);
  }
}

}  // namespace

size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  try {
    Json document = nybble::parse_json({data, size}, "the input");
    for (int count = 1 + random() % 3; count > 0; --count) mutate(document, random);
    const std::string text = document.dump(-1, ' ', false, Json::error_handler_t::replace);
    return text.size() <= most ? text.copy(data, most) : size;
  } catch (const nybble::Error&) {
    return LLVMFuzzerMutate(data, size, most);
  }
}
