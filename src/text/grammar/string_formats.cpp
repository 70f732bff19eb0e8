#include "text/grammar/string_formats.h"

#include <fmt/core.h>

namespace nybble {
namespace {

std::string date() {
  constexpr std::string_view kYear = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  constexpr std::string_view kDay =
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  constexpr std::string_view kMultipleOfFour = "(0[48]|[2468][048]|[13579][26])";
  return fmt::format(R"(({0}-{1}|(\d\d{2}|{2}00)-02-29))", kYear, kDay, kMultipleOfFour);
}

std::string time_of_day() {
  return fmt::format(R"({0}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{0}))", R"(([01]\d|2[0-3]):[0-5]\d)");
}

std::string duration() {
  return fmt::format("P({0}W|({0}Y({0}M({0}D)?)?|{0}M({0}D)?|{0}D)({1})?|{1})", R"(\d{1,6})",
                     fmt::format("T({0}H({0}M({0}S)?)?|{0}M({0}S)?|{0}S)", R"(\d{1,6})"));
}

std::string host() { return "([a-zA-Z0-9]{1,30}(-[a-zA-Z0-9]{1,15}){0,2}\\.){1,3}[a-zA-Z]{2,12}"; }

// Eight groups, or fewer with :: in the place of the rest.
std::string ipv6() {
  constexpr std::string_view kGroup = "[0-9a-fA-F]{1,4}";
  const auto up_to = [&](int count) {
    return count == 0 ? "" : fmt::format("({0}(:{0}){{0,{1}}})?", kGroup, count - 1);
  };
  std::string pattern = fmt::format("({0}(:{0}){{7}}|::{1}", kGroup, up_to(7));
  for (int before = 1; before <= 7; ++before)
    pattern += fmt::format("|({}:){{{}}}:{}", kGroup, before, up_to(7 - before));
  return pattern + ")";
}

std::optional<std::string> unanchored_pattern(std::string_view format) {
  if (format == "date") return date();
  if (format == "time") return time_of_day();
  if (format == "date-time") return date() + "T" + time_of_day();
  if (format == "duration") return duration();
  if (format == "uuid") return fmt::format("{0}{{8}}(-{0}{{4}}){{3}}-{0}{{12}}", "[0-9a-fA-F]");
  // pydantic's, with the version.
  if (format.size() == 5 && format.starts_with("uuid") && format[4] >= '1' && format[4] <= '8')
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-[89abAB]{0}{{3}}-{0}{{12}}", "[0-9a-fA-F]", format[4]);
  if (format == "ipv6") return ipv6();
  if (format == "ipv4") return fmt::format(R"(({0}\.){{3}}{0})", R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))");
  if (format == "hostname" || format == "idn-hostname") return host();
  if (format == "email" || format == "idn-email") return R"([\w+-]{1,20}(\.[\w+-]{1,20}){0,2}@)" + host();
  if (format == "uri" || format == "iri") {
    return fmt::format(R"(https?://{0}(:[1-9]\d{{0,3}})?(/{1}*)?(#{1}*)?)", host(),
                       R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2}))");
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> format_pattern(std::string_view format) {
  const std::optional<std::string> pattern = unanchored_pattern(format);
  return pattern ? std::optional("^" + *pattern + "$") : std::nullopt;
}

}  // namespace nybble
