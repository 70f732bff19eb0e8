#include "text/template/chat_template.h"

#include <string>
#include <utility>

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"
#include "text/template/characters.h"
#include "text/template/interpreter.h"
#include "text/template/parser.h"
#include "text/template/request.h"
#include "text/template/resolver.h"

namespace nybble {

namespace fs = std::filesystem;

constexpr size_t kMaxSourceBytes = 1'000'000;
constexpr size_t kMaxMessageBytes = 500;

// A template that is ready to render.
class TemplateProgram {
 public:
  TemplateProgram(std::string_view source, std::string origin) : source_(source), origin_(std::move(origin)) {
    if (source.size() > kMaxSourceBytes) fail("{} is larger than {}", origin_, format_bytes(kMaxSourceBytes));
    if (!jinja::is_utf8(source)) fail("{} is not valid UTF-8", origin_);
    int line = 1;
    try {
      root_ = jinja::parse(source, line);
      jinja::resolve(root_, line);
    } catch (const Error& error) {
      fail_at(line, error);
    }
  }

  Prompt render(jinja::Dict variables) const {
    int line = 1;
    try {
      return jinja::interpret(root_, std::move(variables), line).spans();
    } catch (const Error& error) {
      fail_at(line, error);
    }
  }

  bool reads(std::string_view variable) const { return jinja::reads(root_, variable); }

  const std::string& source() const { return source_; }

 private:
  // The message may quote any amount of the template or of the request.
  [[noreturn]] void fail_at(int line, const Error& error) const {
    std::string message = error.what();
    if (message.size() > kMaxMessageBytes) {
      message = message.substr(0, jinja::character_before(message, kMaxMessageBytes).begin) + "...";
    }
    fail("{}, line {}: {}", origin_, line, escape_controls(message));
  }

  std::string source_;
  std::string origin_;
  jinja::Block root_;
};

struct TemplatePrograms {
  std::optional<TemplateProgram> usual;
  std::optional<TemplateProgram> for_tools;

  explicit operator bool() const { return usual || for_tools; }
};

namespace {

std::optional<TemplateProgram> program_in_file(const fs::path& path) {
  return fs::exists(path) ? std::optional(TemplateProgram(read_text_file(path), path.string())) : std::nullopt;
}

TemplatePrograms programs_in_json(const fs::path& path) {
  const Setting setting = Setting::load_if_present(path)["chat_template"];
  TemplatePrograms programs;
  const auto add = [&](std::string_view name, const Setting& source) {
    if (name != "default" && name != "tool_use") return;
    const std::string origin = fmt::format("the {} chat template in {}", name, path.string());
    (name == "default" ? programs.usual : programs.for_tools).emplace(source.as<std::string>(), origin);
  };
  if (setting.is_array()) {
    for (const Setting& entry : setting.items()) add(entry["name"].as<std::string>(), entry["template"]);
    if (!programs && !setting.items().empty()) setting.reject("has no template named 'default' or 'tool_use'");
  } else if (setting) {
    add("default", setting);
  }
  return programs;
}

TemplatePrograms find_programs(const fs::path& folder) {
  TemplatePrograms programs{program_in_file(folder / "chat_template.jinja"),
                            program_in_file(folder / "additional_chat_templates" / "tool_use.jinja")};
  if (!programs) programs = programs_in_json(folder / "tokenizer_config.json");
  if (!programs) programs = programs_in_json(folder / "chat_template.json");
  return programs;
}

void add_special_tokens(const Setting& settings, jinja::Dict& tokens) {
  const auto add = [&](const std::string& name, const Setting& token) {
    const Setting content = token.is_object() ? token["content"] : token;
    if (content.is_string()) tokens.set(jinja::Text(name), jinja::Text(content.as<std::string>()));
  };
  for (const auto& [name, value] : settings.entries()) {
    if (name.ends_with("_token")) add(name, value);
    if ((name == "extra_special_tokens" || name == "model_specific_special_tokens") && value.is_object()) {
      for (const auto& [extra_name, token] : value.entries()) add(extra_name, token);
    }
  }
}

jinja::Dict read_special_tokens(const fs::path& folder) {
  const Setting config = Setting::load_if_present(folder / "tokenizer_config.json");
  jinja::Dict tokens;
  add_special_tokens(config, tokens);
  // transformers reads the older file, and prefers it, just where this key is missing.
  if (!config["added_tokens_decoder"])
    add_special_tokens(Setting::load_if_present(folder / "special_tokens_map.json"), tokens);
  return tokens;
}

}  // namespace

struct ChatTemplate::Parts {
  TemplatePrograms programs;
  jinja::Dict special_tokens;
};

ChatTemplate::ChatTemplate(Parts parts) : parts_(std::make_shared<const Parts>(std::move(parts))) {}

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& model_folder) {
  TemplatePrograms programs = find_programs(model_folder);
  if (!programs) return std::nullopt;
  return ChatTemplate({std::move(programs), read_special_tokens(model_folder)});
}

ChatTemplate ChatTemplate::load(const fs::path& model_folder, std::string_view source) {
  return ChatTemplate(
      {TemplatePrograms{.usual = TemplateProgram(source, "chat template")}, read_special_tokens(model_folder)});
}

Prompt ChatTemplate::render(const Json& request) const {
  const jinja::Budget budget;
  jinja::Dict variables = jinja::request_variables(request, parts_->special_tokens);
  const bool has_tools = !variables.find(jinja::Text("tools"))->is(jinja::Kind::kNone);
  const auto& [usual, for_tools] = parts_->programs;
  const std::optional<TemplateProgram>& program = has_tools && for_tools ? for_tools : usual;
  if (!program) fail("the model has a chat template only for requests with tools");
  return program->render(std::move(variables));
}

bool ChatTemplate::reads(std::string_view variable) const {
  return parts_->programs.usual && parts_->programs.usual->reads(variable);
}

std::string ChatTemplate::source() const {
  const auto& [usual, for_tools] = parts_->programs;
  if (usual && for_tools) return usual->source() + '\n' + for_tools->source();
  return (usual ? usual : for_tools)->source();
}

}  // namespace nybble
