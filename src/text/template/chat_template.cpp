#include "text/template/chat_template.h"

#include <set>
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
#include "text/template/text_operations.h"
#include "text/tokenizer/tokenizer_settings.h"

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
    if (jinja::skip_space(source, 0) == source.size()) fail("{} is empty", origin_);
    int line = 1;
    try {
      root_ = jinja::parse(source, line);
      jinja::resolve(root_, line);
    } catch (const Error& error) {
      fail_at(origin_, line, error);
    }
  }

  Prompt render(jinja::Dict variables) const {
    int line = 1;
    try {
      return jinja::interpret(root_, std::move(variables), line).spans();
    } catch (const Error& error) {
      // A client may get this, and has no business with the server's paths.
      fail_at("chat template", line, error);
    }
  }

  bool reads(std::string_view variable) const { return jinja::reads(root_, variable); }

  std::set<std::string_view> literals() const { return jinja::literals_of(root_); }

  const std::string& source() const { return source_; }

 private:
  // The message may quote any amount of the template or of the request.
  [[noreturn]] static void fail_at(std::string_view origin, int line, const Error& error) {
    std::string message = error.what();
    if (message.size() > kMaxMessageBytes) {
      message = message.substr(0, jinja::character_before(message, kMaxMessageBytes).begin) + "...";
    }
    fail("{}, line {}: {}", origin, line, escape_controls(message));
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
  } else if (setting.is_object()) {
    for (const auto& [name, source] : setting.entries()) add(name, source);
  } else if (setting) {
    add("default", setting);
  }
  if (!programs && !setting.items().empty()) setting.reject("has no template named 'default' or 'tool_use'");
  return programs;
}

TemplatePrograms find_programs(const TokenizerSettings& settings) {
  const fs::path& folder = settings.folder;
  const fs::path others = folder / "additional_chat_templates";
  TemplatePrograms programs{program_in_file(others / "default.jinja"), program_in_file(others / "tool_use.jinja")};
  if (!programs.usual) programs.usual = program_in_file(folder / "chat_template.jinja");
  if (programs) return programs;
  programs = programs_in_json(folder / "tokenizer_config.json");
  if (programs && !settings.config["processor_class"]) return programs;
  // vLLM takes the template of a multimodal model's processor, unless the request has tools.
  TemplatePrograms of_processor = programs_in_json(folder / "chat_template.json");
  if (!programs || !of_processor.usual) return programs ? std::move(programs) : std::move(of_processor);
  return {std::move(of_processor.usual), std::move(programs.for_tools ? programs.for_tools : programs.usual)};
}

}  // namespace

struct ChatTemplate::Parts {
  Parts(TemplatePrograms found, const TokenizerSettings& settings) : programs(std::move(found)), literals(1, '\0') {
    for (const auto& [name, token] : settings.named_tokens) {
      special_tokens.set(jinja::Text(name), jinja::Text(token.content));
      control_tokens.insert(token.content);
    }
    for (const AddedToken& token : settings.extra_tokens) control_tokens.insert(token.content);
    for (const Setting& token : settings.config["chat_control_tokens"].items()) {
      control_tokens.insert(token.as<std::string>());
    }
    for (const auto* program : {&programs.usual, &programs.for_tools}) {
      if (!*program) continue;
      for (const std::string_view literal : (*program)->literals()) literals.append(literal).push_back('\0');
    }
  }

  TemplatePrograms programs;
  jinja::Dict special_tokens;
  std::set<std::string, std::less<>> control_tokens;
  std::string literals;
  bool is_gpt_oss_own = false;
};

ChatTemplate::ChatTemplate(Parts parts) : parts_(std::make_shared<const Parts>(std::move(parts))) {}

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& model_folder) {
  const TokenizerSettings settings = TokenizerSettings::load(model_folder);
  TemplatePrograms programs = find_programs(settings);
  if (!programs) return std::nullopt;
  Parts parts(std::move(programs), settings);
  parts.is_gpt_oss_own = parts.literals.find("# Valid channels: analysis, commentary, final.") != std::string::npos;
  return ChatTemplate(std::move(parts));
}

ChatTemplate ChatTemplate::load(const fs::path& model_folder, std::string_view source) {
  TemplatePrograms programs{.usual = TemplateProgram(source, "chat template")};
  return ChatTemplate(Parts(std::move(programs), TokenizerSettings::load(model_folder)));
}

Prompt ChatTemplate::render(const Json& request, const TrackedValues& tracked) const {
  const jinja::Budget budget;
  jinja::Dict variables = jinja::request_variables(request, parts_->special_tokens, tracked);
  const bool has_tools = !variables.find(jinja::Text("tools"))->is(jinja::Kind::kNone);
  const auto& [usual, for_tools] = parts_->programs;
  const std::optional<TemplateProgram>& program = has_tools && for_tools ? for_tools : usual;
  if (!program) fail("the model has a chat template only for requests with tools");
  return program->render(std::move(variables));
}

bool ChatTemplate::reads(std::string_view variable) const {
  return parts_->programs.usual && parts_->programs.usual->reads(variable);
}

std::string_view ChatTemplate::literals() const { return parts_->literals; }

bool ChatTemplate::has_literal(std::string_view text) const {
  return jinja::find_text(literals(), '\0' + std::string(text) + '\0') != std::string_view::npos;
}

bool ChatTemplate::is_gpt_oss_own() const { return parts_->is_gpt_oss_own; }

bool ChatTemplate::declares_control_token(std::string_view token) const {
  return parts_->control_tokens.contains(token);
}

std::string ChatTemplate::source() const {
  const auto& [usual, for_tools] = parts_->programs;
  if (usual && for_tools) return usual->source() + '\n' + for_tools->source();
  return (usual ? usual : for_tools)->source();
}

}  // namespace nybble
