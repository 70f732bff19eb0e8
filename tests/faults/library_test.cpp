#include <gmock/gmock.h>

#include "faults/injector.h"
#include "nybble.h"
#include "support/chat_model.h"

namespace nybble::test {
namespace {

// The last status of a whole use, and the ids that came of it.
struct Outcome {
  nybble_status status = NYBBLE_OK;
  Json ids;

  void take(nybble_engine* engine, const char* fields) {
    nybble_reply* reply = nullptr;
    const char* json = nullptr;
    status = nybble_complete(engine, nullptr, fields, &reply);
    if (status == NYBBLE_OK) status = nybble_reply_json(reply, 60'000, &json, nullptr);
    if (status == NYBBLE_OK) {
      const Spared spared;
      ids = Json::parse(json)["choices"][0]["token_ids"];
    }
    nybble_reply_close(reply);
  }
};

constexpr const char* kFields = R"({"prompt": [1, 2, 3], "max_tokens": 2, "seed": 1, "return_token_ids": true})";

void sweep_whole_use(Fault fault, const std::string& model, std::vector<const char*> flags, int max_trials) {
  flags.insert(flags.end(),
               {"--device", "cpu", "--threads", "3", "--max-model-len", "64", "--max-num-seqs", "2", nullptr});
  Outcome outcome;
  const auto trial = [&] {
    nybble_engine* engine = nullptr;
    outcome.status = nybble_engine_open(model.c_str(), flags.data(), &engine);
    if (outcome.status == NYBBLE_OK) outcome.take(engine, kFields);
    nybble_engine_close(engine);
  };
  trial();
  const Json expected = outcome.ids;
  ASSERT_EQ(expected.size(), 2) << nybble_last_error();
  const auto check = [&](bool met) {
    EXPECT_EQ(outcome.ids, expected);
    if (outcome.status == NYBBLE_OK) return;
    EXPECT_TRUE(met && outcome.status < 0) << outcome.status;
    EXPECT_THAT(nybble_last_error(), testing::HasSubstr(fault == Fault::kRead ? model : "out of memory"));
  };
  EXPECT_GT(sweep(fault, max_trials, trial, check), 5);
}

TEST(Library, AnyAllocationOfALoadMayFail) {
  sweep_whole_use(Fault::kAllocation, "tests/checkpoints/gpt-oss-quark-router", {}, 100);
  sweep_whole_use(Fault::kAllocation, ChatModel().path(), {"--load-format", "dummy", "-q", "nvfp4"}, 100);
}

TEST(Library, AnyReadOfALoadMayFail) {
  for (const std::string name : {"llama-bf16", "qwen2-awq-gemm", "llama-quark-rot-shared32"})
    sweep_whole_use(Fault::kRead, "tests/checkpoints/" + name, {}, 50);
  sweep_whole_use(Fault::kRead, ChatModel().path(), {"--load-format", "dummy"}, 50);
}

TEST(Library, AnEngineOutlivesAnyFailedAllocation) {
  const ChatModel model;
  const std::array<const char*, 5> flags = {"--load-format", "dummy", "--device", "cpu", nullptr};
  nybble_engine* engine = nullptr;
  ASSERT_EQ(nybble_engine_open(model.path().c_str(), flags.data(), &engine), NYBBLE_OK) << nybble_last_error();
  Outcome expected;
  expected.take(engine, kFields);
  Outcome outcome;
  const auto check = [&](bool met) {
    EXPECT_TRUE(outcome.status == NYBBLE_OK ? outcome.ids == expected.ids
                                            : met && outcome.status == NYBBLE_OUT_OF_MEMORY)
        << outcome.status << ", " << nybble_last_error();
    outcome.take(engine, kFields);
    EXPECT_TRUE(outcome.status == NYBBLE_OK && outcome.ids == expected.ids) << nybble_last_error();
  };
  EXPECT_GT(sweep(Fault::kAllocation, 1000, [&] { outcome.take(engine, kFields); }, check), 50);
  nybble_engine_close(engine);
}

}  // namespace
}  // namespace nybble::test
