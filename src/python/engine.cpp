#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/interruption.h"
#include "base/json_value.h"
#include "bindings.h"
#include "embed/hosted_engine.h"
#include "embed/offline.h"
#include "options/serve_flags.h"
#include "server/protocols/json_text.h"
#include "server/protocols/protocols.h"

namespace nybble::python {
namespace {

namespace nb = nanobind;
using embed::HostedEngine;

constexpr double kSignalSeconds = 0.05;

// Takes the GIL to run Python's signal handlers, and throws what they raise.
void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

struct Reply {
  std::shared_ptr<HostedEngine> engine;
  std::shared_ptr<HostedEngine::Call> call;
};

struct EngineHandle {
  explicit EngineHandle(const std::vector<std::string>& arguments) {
    Stopwatch since_check;
    const auto poll = [&] {
      if (since_check.seconds() < kSignalSeconds) return;
      since_check = {};
      check_signals();
    };
    const Interruption interruption(poll);
    engine = HostedEngine::open(arguments);
  }

  std::shared_ptr<HostedEngine> engine;
};

template <auto kRead>
Reply start(const EngineHandle& handle, const std::string& body, uint64_t number, const ServedAdapter* adapter) {
  Job job = kRead(handle.engine->model(), Setting::parse(body, "the request"));
  job.adapt(adapter);
  return {handle.engine, handle.engine->start(std::move(job), number)};
}

std::string wait(const Reply& reply) {
  for (;; check_signals()) {
    if (std::optional<std::string> whole = reply.engine->read_whole(*reply.call, kSignalSeconds)) return *whole;
  }
}

std::vector<int32_t> encode(const EngineHandle& handle, const std::string& body) {
  return embed::encode_offline(handle.engine->model(), Setting::parse(body, "the request"));
}

std::string decode(const EngineHandle& handle, std::vector<int32_t> tokens, bool skips_special) {
  const ServedModel& model = handle.engine->model();
  const Tokenizer& tokenizer = model.require_tokenizer();
  const int known = std::max(model.limits.vocabulary, tokenizer.size());
  for (const int32_t token : tokens) {
    if (token < 0 || token >= known) fail("token id {} is outside the model's vocabulary of {}", token, known);
  }
  if (skips_special) std::erase_if(tokens, [&](int32_t token) { return tokenizer.is_special(token); });
  return model.decode(tokens);
}

std::string describe_tokenizer(const EngineHandle& handle) {
  const ServedModel& model = handle.engine->model();
  const Tokenizer& tokenizer = model.require_tokenizer();
  Json facts = {{"size", tokenizer.size()}, {"folder", model.tokenizer_folder.string()}};
  for (const std::string name : {"bos_token", "eos_token", "pad_token"}) {
    const AddedToken* token = model.tokenizer_settings.named(name);
    const std::optional<int32_t> id = token == nullptr ? std::nullopt : tokenizer.find(token->content);
    facts[name] = token == nullptr ? Json() : Json(token->content);
    facts[name + "_id"] = id ? Json(*id) : Json();
  }
  return server::to_text(facts);
}

const char* arity_name(options::Arity arity) {
  if (arity == options::Arity::kSwitch) return "switch";
  if (arity == options::Arity::kOptional) return "optional";
  return arity == options::Arity::kSeveral ? "several" : "one";
}

auto engine_flags() {
  std::vector<std::tuple<std::vector<std::string>, std::string, std::string>> flags;
  for (const options::EngineFlag& flag : options::engine_flags())
    flags.emplace_back(flag.names, arity_name(flag.arity), flag.description);
  return flags;
}

std::string default_sampling(const EngineHandle& handle) {
  const GenerationConfig& generation = handle.engine->model().generation;
  const SamplingParams& sampling = generation.defaults;
  return server::to_text({{"temperature", sampling.temperature},
                          {"top_k", sampling.top_k},
                          {"top_p", sampling.top_p},
                          {"min_p", sampling.min_p},
                          {"repetition_penalty", sampling.repetition_penalty},
                          {"presence_penalty", sampling.presence_penalty},
                          {"frequency_penalty", sampling.frequency_penalty},
                          {"min_tokens", std::min(sampling.min_tokens, sampling.max_tokens.value_or(16))},
                          {"skip_special_tokens", generation.skip_special_tokens},
                          {"max_tokens", sampling.max_tokens.value_or(16)}});
}

}  // namespace

void bind_engine(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("engine_flags", engine_flags);
  nb::class_<Reply>(module, "Reply")
      .def("wait", wait, without_gil)
      .def(
          "wait_briefly", [](const Reply& reply) { return reply.engine->has_ended(*reply.call, kSignalSeconds); },
          without_gil)
      .def("has_ended", [](const Reply& reply) { return reply.engine->has_ended(*reply.call); })
      .def("read_events", [](const Reply& reply) { return reply.engine->read_events(*reply.call); })
      .def("cancel", [](const Reply& reply) { reply.engine->cancel(*reply.call); }, without_gil);
  const nb::class_<ServedAdapter> adapter(module, "Adapter");
  nb::class_<EngineHandle>(module, "Engine")
      .def(nb::init<const std::vector<std::string>&>(), without_gil)
      .def("start", start<embed::read_offline>, nb::arg(), nb::arg(), nb::arg().none(), without_gil)
      .def("start_embedding", start<server::read_embeddings>, nb::arg(), nb::arg(), nb::arg().none(), without_gil)
      .def("start_score", start<server::read_score>, nb::arg(), nb::arg(), nb::arg().none(), without_gil)
      .def(
          "open_adapter",
          [](const EngineHandle& handle, const std::string& path) { return handle.engine->open_adapter(path); },
          without_gil)
      .def("max_loras", [](const EngineHandle& handle) { return handle.engine->model().limits.adapters; })
      .def(
          "wait_for_news",
          [](const EngineHandle& handle, double seconds) { return handle.engine->wait_for_news(seconds); }, without_gil)
      .def("encode", encode, without_gil)
      .def("decode", decode, without_gil)
      .def("describe_tokenizer", describe_tokenizer)
      .def("default_sampling", default_sampling)
      .def("reset_prefix_cache", [](const EngineHandle& handle) { handle.engine->reset_prefix_cache(); });
}

}  // namespace nybble::python
