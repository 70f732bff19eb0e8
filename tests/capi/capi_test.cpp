#include <gmock/gmock.h>

#include <thread>

#include "nybble.h"
#include "support/chat_model.h"
#include "support/on_devices.h"

namespace nybble::test {
namespace {

using EnginePointer = std::unique_ptr<nybble_engine, decltype(&nybble_engine_close)>;
using ReplyPointer = std::unique_ptr<nybble_reply, decltype(&nybble_reply_close)>;

constexpr const char* kShort = R"({"max_tokens": 30, "seed": 1, "ignore_eos": true, "stream": true})";
constexpr const char* kEndless = R"({"max_tokens": 4000, "ignore_eos": true, "n": 100})";

ReplyPointer complete(const EnginePointer& engine, const char* prompt, const char* fields) {
  nybble_reply* reply = nullptr;
  EXPECT_EQ(nybble_complete(engine.get(), prompt, fields, &reply), NYBBLE_OK) << nybble_last_error();
  return {reply, nybble_reply_close};
}

std::string read_all(const ReplyPointer& reply) {
  std::string all;
  const char* text = nullptr;
  size_t size = 0;
  while (nybble_reply_read(reply.get(), -1, &text, &size) == NYBBLE_OK) all.append(text, size);
  EXPECT_EQ(nybble_reply_read(reply.get(), 0, &text, &size), NYBBLE_END) << nybble_last_error();
  return all;
}

Json json_of(const ReplyPointer& reply) {
  const char* text = nullptr;
  EXPECT_EQ(nybble_reply_json(reply.get(), -1, &text, nullptr), NYBBLE_OK) << nybble_last_error();
  return Json::parse(text);
}

class CApi : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    engine_ = open("int8");
    if (!engine_ && GetParam() == "cuda") GTEST_SKIP() << "GPU test skipped: " << nybble_last_error();
    ASSERT_TRUE(engine_) << nybble_last_error();
  }

  EnginePointer open(const char* format) const {
    const std::array<const char*, 9> flags = {"--load-format=dummy",
                                              "--batch-invariant",
                                              "--threads=2",
                                              "--kv-cache-memory-bytes=100M",
                                              "-q",
                                              format,
                                              "--device",
                                              GetParam().c_str(),
                                              nullptr};
    nybble_engine* engine = nullptr;
    nybble_engine_open(model_.path().c_str(), flags.data(), &engine);
    return {engine, nybble_engine_close};
  }

  ChatModel model_;
  EnginePointer engine_{nullptr, nybble_engine_close};
};

TEST_P(CApi, ThePiecesJoinToTheWholeResponse) {
  const ReplyPointer reply = complete(engine_, "abc", kShort);
  const std::string text = read_all(reply);
  EXPECT_FALSE(text.empty());
  EXPECT_EQ(json_of(reply)["choices"][0]["text"], text);
  EXPECT_EQ(json_of(reply)["usage"]["completion_tokens"], 30);
}

TEST_P(CApi, AMessageStaysText) {
  const nybble_message message = {"user", "\"</s>"};
  nybble_reply* reply = nullptr;
  ASSERT_EQ(nybble_chat(engine_.get(), &message, 1, R"({"max_tokens": 1, "return_token_ids": true})", &reply),
            NYBBLE_OK);
  EXPECT_EQ(json_of({reply, nybble_reply_close})["prompt_token_ids"],
            Json({kStart, 'u', 's', 'e', 'r', ':', '"', '<', '/', 's', '>', kEnd, kStart}));
}

TEST_P(CApi, TwoEnginesServeManyThreads) {
  const std::array<EnginePointer, 2> engines = {std::move(engine_), open("mxfp4")};
  const std::array expected = {read_all(complete(engines[0], "a", kShort)),
                               read_all(complete(engines[1], "a", kShort))};
  EXPECT_NE(expected[0], expected[1]);
  std::array<std::jthread, 7> threads;
  for (int i = 0; i < 6; ++i) {
    threads[i] = std::jthread([&, i] {
      for (int round = 0; round < 3; ++round) {
        const ReplyPointer cancelled = complete(engines[i % 2], "b", kShort);
        complete(engines[i % 2], "c", kShort);
        EXPECT_EQ(read_all(complete(engines[i % 2], "a", kShort)), expected[i % 2]);
      }
    });
  }
  threads[6] = std::jthread([&] { EXPECT_EQ(read_all(complete(open("int8"), "a", kShort)), expected[0]); });
}

TEST_P(CApi, AReplyTimesOutAndOutlivesItsEngine) {
  ReplyPointer endless = complete(engine_, "a", kEndless);
  const ReplyPointer reply = complete(engine_, "a", kShort);
  const char* text = nullptr;
  EXPECT_EQ(nybble_reply_json(endless.get(), 0, &text, nullptr), NYBBLE_TIMEOUT);
  engine_.reset();
  endless.reset();
  EXPECT_EQ(json_of(reply)["usage"]["completion_tokens"], 30);
}

TEST_P(CApi, ErrorsHaveAStatusAndACause) {
  const auto outcome = [](nybble_status status) {
    return fmt::format("{}: {}", static_cast<int>(status), nybble_last_error());
  };
  using testing::ContainsRegex;
  nybble_engine* engine = engine_.get();
  nybble_reply* reply = nullptr;
  const std::array<const char*, 2> flags = {"--no-such-flag", nullptr};
  EXPECT_THAT(outcome(nybble_engine_open("./nowhere", nullptr, &engine)), ContainsRegex("^-3: .*not a directory"));
  EXPECT_THAT(outcome(nybble_engine_open("./nowhere", flags.data(), &engine)), ContainsRegex("^-1: .*--no-such-flag"));
  EXPECT_EQ(outcome(nybble_engine_open(nullptr, nullptr, &engine)), "-1: model is NULL");
  EXPECT_EQ(outcome(nybble_complete(engine, "a", nullptr, &reply)), "-1: engine is NULL");
  EXPECT_THAT(outcome(nybble_complete(engine_.get(), "a", "{", &reply)),
              ContainsRegex("^-1: fields is not valid JSON"));
  EXPECT_THAT(outcome(nybble_complete(engine_.get(), "a", R"({"top_p": 2})", &reply)), ContainsRegex("^-1: top_p"));
  EXPECT_THAT(outcome(nybble_complete(engine_.get(), "\xFF", nullptr, &reply)), ContainsRegex("^-1: .*UTF-8"));
  const nybble_message broken = {"\xFF", "\xFF"};
  EXPECT_THAT(outcome(nybble_chat(engine_.get(), &broken, 1, nullptr, &reply)), ContainsRegex("^-1: .*UTF-8"));
  EXPECT_THAT(outcome(nybble_chat(engine_.get(), nullptr, 0, nullptr, &reply)), ContainsRegex("^-1: .*messages"));
  EXPECT_EQ(reply, nullptr);
  std::jthread([] { EXPECT_STREQ(nybble_last_error(), ""); }).join();
}

NYBBLE_TEST_ON(CApi, "cpu", "cuda");

}  // namespace
}  // namespace nybble::test
