#include "text/grammar/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>

namespace nybble {
namespace {

// On either side of the point, beyond those of the bounds.
constexpr int kMaxDigits = 20;
// Keeps every value finite as a double.
constexpr int kMaxExponentDigits = 2;

struct Decimal {
  bool negative = false;
  std::string whole;
  std::string fraction;
  bool exclusive = false;
};

Decimal decimal_of(NumberRange::Bound bound) {
  const long double size = std::abs(bound.value);
  if (size == std::trunc(size)) return {bound.value < 0, fmt::format("{:.0f}", size), "", bound.exclusive};
  std::array<char, 400> buffer{};
  const std::string text(
      buffer.data(),
      std::to_chars(buffer.begin(), buffer.end(), static_cast<double>(size), std::chars_format::fixed).ptr);
  const size_t point = text.find('.');
  return {bound.value < 0, text.substr(0, point), text.substr(point + 1), bound.exclusive};
}

// 0.99999999999999999 is below 1, but is read as 1. So the nearest double inside takes the place of an open bound.
NumberRange::Bound closed(NumberRange::Bound bound, double inward) {
  const double inside = std::nextafter(static_cast<double>(bound.value), inward);
  return bound.exclusive && std::isfinite(inside) ? NumberRange::Bound{inside, false} : bound;
}

int sign_of(int difference) { return (difference > 0) - (difference < 0); }

class NumberReader {
 public:
  enum class Part { kWhole, kFraction, kExponentSign, kExponent };

  struct Progress {
    Part part = Part::kWhole;
    int digits = 0;  // of this part
    bool negative = false;
    bool nonzero = false;
    std::array<int, 2> order = {};  // of the digits so far against the same digits of each bound

    auto operator<=>(const Progress&) const = default;
  };

  NumberReader(const NumberRange& range, bool integers_only)
      : integers_only_(integers_only), is_free_(!range.lower && !range.upper && !integers_only) {
    for (const int side : {kLower, kUpper}) {
      const std::optional<NumberRange::Bound>& bound = side == kLower ? range.lower : range.upper;
      if (!bound) continue;
      const Decimal given = decimal_of(*bound);
      max_whole_ = std::max<int>(max_whole_, given.whole.size() + 1);
      max_fraction_ = std::max<int>(max_fraction_, given.fraction.size() + kMaxDigits);
      bounds_[side] = integers_only ? given : decimal_of(closed(*bound, side == kLower ? HUGE_VAL : -HUGE_VAL));
    }
  }

  std::optional<Progress> after(Progress at, char symbol) const {
    if (symbol >= '0' && symbol <= '9') return after_digit(at, symbol);
    if (at.digits == 0) {
      if (at.part == Part::kExponentSign && (symbol == '+' || symbol == '-')) return Progress{Part::kExponent};
      if (at.part == Part::kWhole && symbol == '-' && !at.negative) return Progress{.negative = true};
    } else if (symbol == '.' && at.part == Part::kWhole && !integers_only_) {
      return at_point(at);
    } else if ((symbol == 'e' || symbol == 'E') && at.part != Part::kExponent && is_free_) {
      return Progress{Part::kExponentSign};
    }
    return std::nullopt;
  }

  bool is_complete(Progress at) const {
    if (at.digits == 0) return false;
    if (is_free_) return true;
    if (at.negative && !at.nonzero) return false;
    if (at.part == Part::kWhole) at = at_point(at);
    return is_inside(at, kLower) && is_inside(at, kUpper);
  }

 private:
  static constexpr int kLower = 0;
  static constexpr int kUpper = 1;

  std::optional<Progress> after_digit(Progress at, char digit) const {
    if (at.part == Part::kExponentSign || at.part == Part::kExponent) {
      return at.digits < kMaxExponentDigits ? std::optional(Progress{Part::kExponent, at.digits + 1}) : std::nullopt;
    }
    const bool whole = at.part == Part::kWhole;
    const bool after_leading_zero = whole && at.digits > 0 && !at.nonzero;
    if (after_leading_zero || at.digits == (whole ? max_whole_ : max_fraction_)) return std::nullopt;
    for (const int side : {kLower, kUpper}) {
      if (!bounds_[side] || at.order[side] != 0) continue;
      const std::string& digits = whole ? bounds_[side]->whole : bounds_[side]->fraction;
      at.order[side] = sign_of(digit - (at.digits < digits.size() ? digits[at.digits] : '0'));
    }
    at.nonzero |= digit != '0';
    ++at.digits;
    return at;
  }

  // Of two whole parts, the longer is the greater.
  Progress at_point(const Progress& at) const {
    Progress next = {Part::kFraction, 0, at.negative, at.nonzero, at.order};
    for (const int side : {kLower, kUpper}) {
      const int extra_digits = bounds_[side] ? at.digits - static_cast<int>(bounds_[side]->whole.size()) : 0;
      if (extra_digits != 0) next.order[side] = sign_of(extra_digits);
    }
    return next;
  }

  bool is_inside(const Progress& at, int side) const {
    if (!bounds_[side]) return true;
    const Decimal& bound = *bounds_[side];
    int order = at.order[side] == 0 && at.digits < bound.fraction.size() ? -1 : at.order[side];
    if (at.negative != bound.negative) order = 1;
    if (at.negative) order = -order;
    return order == 0 ? !bound.exclusive : (order > 0) == (side == kLower);
  }

  bool integers_only_;
  bool is_free_;
  std::array<std::optional<Decimal>, 2> bounds_;
  int max_whole_ = kMaxDigits;
  int max_fraction_ = kMaxDigits;
};

}  // namespace

void NumberRange::raise_lower(Bound bound) {
  if (!lower || bound.value > lower->value || (bound.value == lower->value && bound.exclusive)) lower = bound;
}

void NumberRange::reduce_upper(Bound bound) {
  if (!upper || bound.value < upper->value || (bound.value == upper->value && bound.exclusive)) upper = bound;
}

bool NumberRange::holds(long double value) const {
  return (!lower || (lower->exclusive ? value > lower->value : value >= lower->value)) &&
         (!upper || (upper->exclusive ? value < upper->value : value <= upper->value));
}

Automaton number_automaton(const NumberRange& range, bool integers_only, CompileBudget& budget) {
  using Progress = NumberReader::Progress;
  const NumberReader reader(range, integers_only);
  return Automaton::explore(Progress{}, budget, [&](const Progress& at, const auto& add_edge) {
    for (const char symbol : std::string_view("+-.0123456789Ee")) {
      if (const std::optional<Progress> next = reader.after(at, symbol)) add_edge(symbol, symbol, *next);
    }
    return reader.is_complete(at);
  });
}

Automaton multiples_automaton(double step, CompileBudget& budget) {
  // The step is `modulus` units of the last of its decimal places. Of the number, only the remainder is followed.
  const Decimal decimal = decimal_of({step, false});
  const int places = decimal.fraction.size();
  const double modulus = std::strtod((decimal.whole + decimal.fraction).c_str(), nullptr);
  budget.spend(std::min(modulus, 1e9));
  const auto shifted = [&](int64_t remainder, int digit) {
    return (remainder * 10 + digit) % static_cast<int64_t>(modulus);
  };
  using Progress = std::pair<int64_t, int>;  // the remainder, and the digits after the point or -1 before it
  return Automaton::explore(Progress(0, -1), budget, [&](const Progress& at, const auto& add_edge) {
    auto [remainder, digits] = at;
    if (digits < 0 && remainder == 0) add_edge('-', '-', at);
    if (digits < 0) add_edge('.', '.', Progress(remainder, 0));
    if (digits == places) add_edge('0', '0', at);
    for (int digit = 0; digit < 10 && digits != places; ++digit)
      add_edge('0' + digit, '0' + digit, Progress(shifted(remainder, digit), digits < 0 ? -1 : digits + 1));
    for (int place = std::max(digits, 0); place < places; ++place) remainder = shifted(remainder, 0);
    return remainder == 0;
  });
}

}  // namespace nybble
