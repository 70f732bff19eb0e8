#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/interruption.h"
#include "base/json_value.h"
#include "bindings.h"
#include "embed/hosted_engine.h"
#include "embed/offline.h"
#include "server/protocols/json_text.h"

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

Reply start(const EngineHandle& handle, const std::string& body) {
  HostedEngine& engine = *handle.engine;
  return {handle.engine, engine.start(embed::read_offline(engine.model(), Setting::parse(body, "the request")))};
}

std::string wait(const Reply& reply) {
  for (;; check_signals()) {
    if (std::optional<std::string> whole = reply.engine->read_whole(*reply.call, kSignalSeconds)) return *whole;
  }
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
  nb::class_<Reply>(module, "Reply")
      .def("wait", wait, without_gil)
      .def("cancel", [](const Reply& reply) { reply.engine->cancel(*reply.call); }, without_gil);
  nb::class_<EngineHandle>(module, "Engine")
      .def(nb::init<const std::vector<std::string>&>(), without_gil)
      .def("start", start, without_gil)
      .def("default_sampling", default_sampling)
      .def("reset_prefix_cache", [](const EngineHandle& handle) { handle.engine->reset_prefix_cache(); });
}

}  // namespace nybble::python
