#include "tools/calibration/bit_budget.h"

#include <array>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/dialects/names.h"
#include "checkpoint/export/choices.h"
#include "formats/derived_weights.h"
#include "tools/calibration/sensitivity.h"

namespace nybble {
namespace {

// As it is, in groups of 64, in groups of 32, and in int8.
constexpr int kGrades = 4;

WeightFormat format_at(int grade, const WeightSource& weights) {
  WeightFormat format = weights.format();
  if (grade == kGrades - 1) return quantizer_format("int8", weights.columns());
  if (grade > 0 && format.element == Element::kInt4) format.group = std::min(format.group, 128 >> grade);
  return format;
}

double bits_in(const WeightFormat& format, const WeightSource& shape) {
  return 8.0 * format.packed_bytes(shape.rows(), shape.columns());
}

// Its layer, and which of these it is there: what reads a block's input, what writes its output, or a routed expert.
// Other engines fuse the modules of such a place, so they keep one format.
using Place = std::pair<int, std::string>;

Place place_of(const std::string& module) {
  const size_t number = module.find_first_of("0123456789");
  const size_t block = module.find('.', number);
  if (block == std::string::npos) return {0, module};
  const int layer = std::stoi(module.substr(number));
  if (is_routed_expert(module)) return {layer, "experts"};
  constexpr std::array kWriters = {".o_proj", ".out_proj", ".down_proj", ".w2", ".output_linear"};
  const bool writes = std::ranges::any_of(kWriters, [&](const char* ending) { return module.ends_with(ending); });
  return {layer, module.substr(block, module.find('.', block + 1) - block) + (writes ? " out" : " in")};
}

// Modules that change their format together.
struct Unit {
  std::vector<std::string> modules;
  std::array<double, kGrades> bits{};
  std::array<double, kGrades> errors{};  // the squared errors of a sample of its weights
  double divergence = 0;                 // that it causes at grade 0
  int grade = 0;

  double gain_a_bit(int next) const {
    return errors[0] > 0 ? divergence * (errors[grade] - errors[next]) / errors[0] / (bits[next] - bits[grade]) : 0;
  }
};

void add_to_unit(Unit& unit, const std::string& name, const WeightSource& weights, Checkpoint& checkpoint) {
  constexpr int kSampledRows = 16;
  const std::shared_ptr<const WeightSource> floats = floats_of(checkpoint, name, weights);
  const auto sample = std::make_shared<SelectedRows>(floats, 0, std::min(kSampledRows, floats->rows()),
                                                     std::max(1, floats->rows() / kSampledRows));
  WeightPanel exact;
  sample->read_rows({0, sample->rows()}, exact);
  unit.modules.push_back(name);
  for (int grade = 0; grade < kGrades; ++grade) {
    const WeightFormat format = format_at(grade, weights);
    unit.bits[grade] += bits_in(format, weights);
    const std::vector<float> rounded = rounded_rows(QuantizedWeights(sample, format), {0, sample->rows()});
    for (size_t i = 0; i < rounded.size(); ++i) unit.errors[grade] += std::pow(rounded[i] - exact.values[i], 2);
  }
}

// A run for every unit would take time by the square of the depth. So units of a kind are measured in bands of layers,
// with the first and the last layer alone, and share their band's divergence by their sizes.
void measure_units(const FloatModel& model, const Sequences& text, const QuantizedModules& modules,
                   std::map<Place, Unit>& units) {
  constexpr int kInnerBands = 4;
  const int last = units.rbegin()->first.first;
  std::map<Place, std::vector<Unit*>> bands;
  for (auto& [place, unit] : units) {
    const int layer = place.first;
    const int band = layer == 0 ? -1 : (layer == last ? kInnerBands : (layer - 1) * kInnerBands / (last - 1));
    bands[{band, place.second}].push_back(&unit);
  }
  std::vector<RoundingTrial> trials;
  for (const auto& [place, members] : bands) {
    RoundingTrial& trial = trials.emplace_back();
    for (const Unit* unit : members) {
      trial.bytes += static_cast<uint64_t>(unit->bits[0] / 8);
      for (const std::string& name : unit->modules) trial.formats[name] = modules.at(name).scheme.weights;
    }
  }
  const std::vector<double> divergences = measure_divergences(model, text, trials);
  size_t index = 0;
  for (const auto& [place, members] : bands) {
    if (!std::isfinite(divergences[index])) fail("the model's logits are not finite; its weights may be damaged");
    for (Unit* unit : members) unit->divergence = divergences[index] * unit->bits[0] / 8 / trials[index].bytes;
    ++index;
  }
}

// Again and again the step that gains most for its bits, of those that still fit.
void raise_grades(std::map<Place, Unit>& units, double spare_bits) {
  while (true) {
    Unit* best = nullptr;
    int best_grade = 0;
    for (auto& [place, unit] : units) {
      for (int next = unit.grade + 1; next < kGrades; ++next) {
        const double cost = unit.bits[next] - unit.bits[unit.grade];
        if (cost <= 0 || cost > spare_bits) continue;
        if (best != nullptr && unit.gain_a_bit(next) <= best->gain_a_bit(best_grade)) continue;
        best = &unit;
        best_grade = next;
      }
    }
    if (best == nullptr) return;
    spare_bits -= best->bits[best_grade] - best->bits[best->grade];
    best->grade = best_grade;
  }
}

double count_weights(const QuantizedModules& modules) {
  double weights = 0;
  for (const auto& [name, module] : modules) weights += 1.0 * module.source->rows() * module.source->columns();
  return weights;
}

}  // namespace

double bits_a_weight(const QuantizedModules& modules) {
  double bits = 0;
  for (const auto& [name, module] : modules) bits += bits_in(module.scheme.weights, *module.source);
  return bits / count_weights(modules);
}

void require_within_budget(const QuantizedModules& modules, double bits) {
  if (const double least = bits_a_weight(modules); !(bits >= least))
    fail("--bits {} is too few: this format takes {:.2f} before any layer gets more", bits,
         std::ceil(100 * least) / 100);
}

void spend_bits(const FloatModel& model, const Sequences& text, double bits, QuantizedModules& modules) {
  std::map<Place, Unit> units;
  for (const auto& [name, module] : modules) {
    if (!is_embedding_table(name)) add_to_unit(units[place_of(name)], name, *module.source, model.checkpoint);
  }
  measure_units(model, text, modules, units);
  raise_grades(units, (bits - bits_a_weight(modules)) * count_weights(modules));
  std::map<std::string, int> counts;
  for (const auto& [place, unit] : units) {
    for (const std::string& name : unit.modules) {
      auto& [scheme, source] = modules.at(name);
      if (const WeightFormat format = format_at(unit.grade, *source); format != scheme.weights) {
        scheme.weights = format;
        source = std::make_shared<QuantizedWeights>(floats_of(model.checkpoint, name, *source), format);
      }
      ++counts[to_string(scheme.weights)];
    }
  }
  std::vector<std::string> phrases;
  phrases.reserve(counts.size());
  for (const auto& [format, count] : counts) phrases.push_back(fmt::format("{} in {}", count, format));
  notice("layers for --bits {}: {}", bits, join(phrases));
}

}  // namespace nybble
