#include "nybble.h"

#include <array>

#include "base/json_value.h"
#include "base/log.h"
#include "base/strings.h"
#include "embed/hosted_engine.h"
#include "options/usage_error.h"
#include "server/protocols/protocols.h"

using namespace nybble;
using embed::HostedEngine;

// NOLINTBEGIN(readability-identifier-naming): C names them.
struct nybble_engine {
  std::shared_ptr<HostedEngine> hosted;
};

struct nybble_reply {
  std::shared_ptr<HostedEngine> hosted;
  std::shared_ptr<HostedEngine::Call> call;
  std::string text;
};
// NOLINTEND(readability-identifier-naming)

namespace {

// Not a string, so that reporting a lack of memory needs none.
thread_local std::array<char, 2048> last_error{};

nybble_status status_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::bad_alloc&) {
    return NYBBLE_OUT_OF_MEMORY;
  } catch (const options::UsageError&) {
    return NYBBLE_INVALID;
  } catch (const RequestError& error) {
    if (error.what() == kOutOfMemory) return NYBBLE_OUT_OF_MEMORY;
    return error.is_callers_fault() ? NYBBLE_INVALID : NYBBLE_FAILED;
  } catch (const std::exception&) {
    return NYBBLE_FAILED;
  }
}

// A message may quote a checkpoint or a request, and callers print it as it is.
void keep_error(const char* message) {
  try {
    std::snprintf(last_error.data(), last_error.size(), "%s", escape_controls(message).c_str());
  } catch (const std::bad_alloc&) {
    std::snprintf(last_error.data(), last_error.size(), "%s", cause_of(std::current_exception()));
  }
}

nybble_status guarded(FunctionRef<nybble_status()> work) {
  try {
    return work();
  } catch (const std::exception&) {
    const std::exception_ptr failure = std::current_exception();
    keep_error(cause_of(failure));
    return status_of(failure);
  }
}

template <typename T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) options::fail_usage("{} is NULL", name);
  return pointer;
}

nybble_status start(nybble_engine* engine, const char* fields, nybble_reply** reply,
                    Job (*read)(const ServedModel&, const Setting&), FunctionRef<void(Json&)> add_prompt) {
  return guarded([&] {
    *given(reply, "reply") = nullptr;
    auto own = std::make_unique<nybble_reply>();
    own->hosted = given(engine, "engine")->hosted;
    Job job;
    try {
      Json body = parse_json(fields != nullptr ? fields : "{}", "fields");
      if (!body.is_object()) fail("fields must be a JSON object");
      body.erase("stream");
      add_prompt(body);
      job = read(own->hosted->model(), {std::move(body), "the request"});
    } catch (const Error&) {
      throw RequestError::current();
    }
    own->call = own->hosted->start(std::move(job));
    *reply = own.release();
    return NYBBLE_OK;
  });
}

nybble_status read(nybble_reply* reply, int timeout_ms, const char** text, size_t* size,
                   std::optional<std::string> (HostedEngine::*take)(HostedEngine::Call&, double)) {
  return guarded([&] {
    *given(text, "text") = "";
    if (size != nullptr) *size = 0;
    HostedEngine& hosted = *given(reply, "reply")->hosted;
    std::optional<std::string> taken = (hosted.*take)(*reply->call, timeout_ms < 0 ? INFINITY : timeout_ms / 1e3);
    if (!taken) return NYBBLE_TIMEOUT;
    reply->text = std::move(*taken);
    *text = reply->text.c_str();
    if (size != nullptr) *size = reply->text.size();
    return reply->text.empty() ? NYBBLE_END : NYBBLE_OK;
  });
}

}  // namespace

const char* nybble_version() { return NYBBLE_VERSION; }
const char* nybble_last_error() { return last_error.data(); }

nybble_status nybble_engine_open(const char* model, const char* const* flags, nybble_engine** engine) {
  return guarded([&] {
    *given(engine, "engine") = nullptr;
    std::vector<std::string> arguments = {fmt::format("--model={}", given(model, "model"))};
    for (; flags != nullptr && *flags != nullptr; ++flags) arguments.emplace_back(*flags);
    *engine = new nybble_engine{HostedEngine::open(arguments)};
    return NYBBLE_OK;
  });
}

void nybble_engine_close(nybble_engine* engine) { delete engine; }

nybble_status nybble_complete(nybble_engine* engine, const char* prompt, const char* fields, nybble_reply** reply) {
  return start(engine, fields, reply, server::read_completion, [&](Json& body) {
    if (prompt != nullptr) body["prompt"] = prompt;
  });
}

nybble_status nybble_chat(nybble_engine* engine, const nybble_message* messages, size_t count, const char* fields,
                          nybble_reply** reply) {
  return start(engine, fields, reply, server::read_chat, [&](Json& body) {
    if (messages == nullptr) return;
    Json& list = body["messages"] = Json::array();
    for (const nybble_message& message : std::span(messages, count))
      list.push_back({{"role", given(message.role, "a role")}, {"content", given(message.content, "a content")}});
  });
}

nybble_status nybble_reply_read(nybble_reply* reply, int timeout_ms, const char** text, size_t* size) {
  return read(reply, timeout_ms, text, size, &HostedEngine::read_answer);
}

nybble_status nybble_reply_json(nybble_reply* reply, int timeout_ms, const char** text, size_t* size) {
  return read(reply, timeout_ms, text, size, &HostedEngine::read_whole);
}

void nybble_reply_close(nybble_reply* reply) {
  if (reply != nullptr) reply->hosted->cancel(*reply->call);
  delete reply;
}
