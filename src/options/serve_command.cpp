#include "options/serve_command.h"

#include <algorithm>

#include "base/json_value.h"
#include "base/strings.h"
#include "options/arguments.h"
#include "options/config_file.h"
#include "options/serve_environment.h"
#include "options/serve_flags.h"
#include "options/usage_error.h"
#include "options/values.h"

namespace nybble::options {
namespace {

using GivenFlags = std::vector<GivenFlag>;

auto named(std::string_view name) {
  return [name](const GivenFlag& given) { return given.flag->name == name; };
}

// vLLM takes an empty value for none at all, so an unset shell variable would silently drop a key or a template.
void refuse_empty_values(const GivenFlags& flags) {
  for (const GivenFlag& given : flags) {
    if (given.flag->treatment == Treatment::kIgnored || given.flag->name == "--model") continue;
    if (std::ranges::any_of(given.values, [](const std::string& value) { return trim(value).empty(); }))
      fail_usage("{} {}", given.flag->name, kEmptyValue);
  }
}

// Leaves one use of each flag in `settled`: the last, with the dotted keys of `source` merged into it.
void overlay(GivenFlags& settled, GivenFlags source) {
  std::ranges::stable_partition(source, [](const GivenFlag& given) { return given.key_path.empty(); });
  for (const GivenFlag& given : source) {
    auto place = std::ranges::find(settled, given.flag, &GivenFlag::flag);
    if (place == settled.end()) place = settled.insert(place, {.flag = given.flag});
    if (given.key_path.empty()) {
      place->values = given.values;
      continue;
    }
    if (given.flag->arity != Arity::kJsonObject) fail_usage("{} takes no dotted keys", given.flag->name);
    refuse_empty_values({*place});
    Json object = is_neutral(*place) ? Json::object() : parse_json_flag(*place);
    set_dotted_key(object, given);
    place->values = {print_json(object)};
  }
}

GivenFlags settle(const GivenFlags& command_line, const FlagNames& names) {
  GivenFlags settled;
  for (const GivenFlag& given : command_line) {
    if (given.flag->name != "--config") continue;
    refuse_empty_values({given});
    overlay(settled, read_config_file(given.values.front(), names));
  }
  overlay(settled, command_line);
  refuse_empty_values(settled);
  std::erase_if(settled, is_neutral);
  return settled;
}

void require_model(const GivenFlags& flags) {
  const auto model = std::ranges::find_if(flags, named("--model"));
  if (model != flags.end() && !model->values.front().empty()) return;
  const auto greedy = std::ranges::find_if(flags, [](const GivenFlag& given) { return given.values.size() > 1; });
  if (greedy == flags.end()) fail_usage("MODEL is required");
  fail_usage("MODEL is required; put it before {}, which takes every word up to the next flag", greedy->flag->name);
}

GivenFlags treated_as(Treatment treatment, GivenFlags flags) {
  std::erase_if(flags, [&](const GivenFlag& given) { return given.flag->treatment != treatment; });
  return flags;
}

// All in one line, so that a launch script is mended in one go.
void refuse(const GivenFlags& flags) {
  std::vector<std::string> refusals;
  for (const GivenFlag& given : flags) {
    const Flag& flag = *given.flag;
    const std::string exception = flag.neutral_values.empty() ? "" : " other than " + join(flag.neutral_values, " or ");
    refusals.push_back(fmt::format("{}{} ({})", flag.name, exception, flag.refusal));
  }
  if (!refusals.empty()) fail("cannot honour {}", join(refusals));
}

void ignore(const GivenFlags& flags, ServeCommand& command) {
  std::vector<std::string> names;
  for (const GivenFlag& given : flags) {
    if (given.flag->arity == Arity::kJsonObject) parse_json_flag(given);
    names.push_back(given.flag->name);
  }
  if (!names.empty()) command.notices.push_back("ignoring flags that only tune vLLM: " + join(names));
}

}  // namespace

ServeCommand parse_serve_command(const std::vector<std::string>& arguments, const Environment& environment) {
  const std::vector<Flag> declared = declared_serve_flags();
  const FlagNames names(declared);
  const GivenFlags command_line = read_arguments(arguments, names);
  if (std::ranges::any_of(command_line, named("--help"))) return {.wants_help = true};

  const GivenFlags flags = settle(command_line, names);
  require_model(flags);
  refuse(treated_as(Treatment::kRefused, flags));

  ServeCommand command;
  command.model.engine.max_num_seqs = 0;
  command.model.engine.prefix_caching = true;
  ignore(treated_as(Treatment::kIgnored, flags), command);
  apply_serve_flags(treated_as(Treatment::kHonoured, flags), command);
  apply_environment(environment, command);
  return command;
}

}  // namespace nybble::options
