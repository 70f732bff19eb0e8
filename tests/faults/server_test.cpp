#include <gmock/gmock.h>

#include <atomic>

#include "backends/registry/registry.h"
#include "faults/injector.h"
#include "faults/running_server.h"
#include "ops/device_error.h"
#include "support/on_devices.h"

namespace nybble::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr const char* kChat = "POST /v1/chat/completions";

// Long enough to fill a page, which the prefix cache then holds.
std::string chat_body(bool streams, int tokens = 2) {
  return fmt::format(R"({{"messages": [{{"role": "user", "content": "{}"}}], "max_tokens": {}, "seed": 1, "n": 2,
      "ignore_eos": true, "return_token_ids": true, "stream": {}, "stop": "zzz", "logprobs": true}})",
                     std::string(32, 'x'), tokens, streams);
}

void sweep_requests(const std::string& device, Fault fault, const std::string& body, int max_trials) {
  const RunningServer server({"--device", device});
  const Spared client;
  const std::string expected = server.ask(kChat, body);
  ASSERT_THAT(expected, HasSubstr("\"finish_reason\":\"length\""));
  std::string response;
  const auto check = [&](bool met) {
    const bool is_refused = response.find("out of memory\",\"type\"") != std::string::npos;
    const bool is_cut_off = expected.starts_with(response);
    EXPECT_TRUE(response == expected || (met && (is_refused || is_cut_off))) << response;
    EXPECT_TRUE(server.comes_to_rest());
    EXPECT_EQ(server.ask(kChat, body), expected);
  };
  EXPECT_GT(sweep(fault, max_trials, [&] { response = server.ask(kChat, body); }, check), 0);
}

class ServerFaults : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    try {
      detect_platform(GetParam());
    } catch (const Error& error) {
      GTEST_SKIP() << "GPU test skipped: " << error.what();
    }
  }
};

TEST_P(ServerFaults, AnyAllocationOfAWholeReplyMayFail) {
  sweep_requests(GetParam(), Fault::kAllocation, chat_body(false), 1000);
}
TEST_P(ServerFaults, AnyAllocationOfAStreamMayFail) {
  sweep_requests(GetParam(), Fault::kAllocation, chat_body(true), 1000);
}

TEST_P(ServerFaults, AnyAllocationOfAForcedCallMayFail) {
  sweep_requests(GetParam(), Fault::kAllocation, R"({"messages": [{"role": "user", "content": "a"}], "max_tokens": 4,
      "seed": 1, "tool_choice": "required", "tools": [{"type": "function", "function": {"name": "f", "parameters":
      {"properties": {"a": {"type": "string", "pattern": "^a+$"}}}}}]})",
                 200);
}

TEST_P(ServerFaults, AnyReadOfASocketMayFail) {
  sweep_requests(GetParam(), Fault::kRead, chat_body(true) + std::string(200'000, ' '), 50);
}

// On a GPU the error is a real one, which lasts as long as the process.
TEST_P(ServerFaults, ADeviceErrorFailsHealthAndEveryRequest) {
  const auto scenario = [] {
    RunningServer server({"--device", GetParam()});
    server.before_steps([](Matrix& output) {
      if (GetParam() == "cpu") throw DeviceError("CUDA failed: an illegal memory access was encountered");
      output.data = nullptr;
    });
    const auto cause = HasSubstr("the engine has stopped: CUDA failed: an illegal memory access");
    const int stream = server.send(RunningServer::request_text(kChat, chat_body(true)));
    EXPECT_THAT(server.ask(kChat, chat_body(false)), AllOf(HasSubstr(" 503 "), cause));
    EXPECT_THAT(RunningServer::receive(stream), cause);
    EXPECT_THAT(server.ask("GET /health"), AllOf(HasSubstr(" 503 "), cause));
    EXPECT_THAT(server.ask(kChat, chat_body(false)), cause);
  };
  EXPECT_EXIT((scenario(), std::_Exit(HasFailure() ? 1 : 0)), testing::ExitedWithCode(0),
              "error: the engine has stopped: CUDA");
}

NYBBLE_TEST_ON(ServerFaults, "cpu", "cuda");

TEST(Server, AStepThatNeverEndsDoesNotHoldUpTheExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto scenario = [] {
    RunningServer server({"--device", "cpu", "--stall-timeout", "0.1"});
    server.before_steps([](Matrix&) { std::this_thread::sleep_for(std::chrono::minutes(2)); });
    std::fputs(server.ask(kChat, chat_body(false)).c_str(), stderr);
  };
  EXPECT_EXIT(scenario(), testing::ExitedWithCode(1), "a step has stalled.*the stalled step has not ended");
}

TEST(Server, AClientMayLeaveAtAnyStep) {
  RunningServer server({"--device", "cpu", "--no-enable-prefix-caching"});
  const std::string neighbour = chat_body(false, 8);
  const std::string expected = server.ask(kChat, neighbour);
  for (const bool streams : {false, true}) {
    // Through the chunks of the prompts, and into the replies.
    for (int step = 0; step < 20; ++step) {
      SCOPED_TRACE(step);
      std::atomic<int> socket = -1;
      std::atomic<bool> has_left = false;
      server.before_steps([&, steps = 0](Matrix&) mutable {
        while (socket < 0) std::this_thread::yield();
        if (steps++ == step) has_left = ::shutdown(socket, SHUT_RDWR) == 0;
      });
      socket = server.send(RunningServer::request_text(kChat, chat_body(streams, 400)));
      EXPECT_EQ(server.ask(kChat, neighbour), expected);
      RunningServer::receive(socket);
      EXPECT_TRUE(server.comes_to_rest());
      server.before_steps(nullptr);
      EXPECT_TRUE(has_left);
    }
  }
}

TEST(Server, AClientMayLeaveAtAnyByte) {
  const RunningServer server({"--device", "cpu"});
  const std::string expected = server.ask(kChat, chat_body(false));
  const std::string text = RunningServer::request_text(kChat, chat_body(true));
  for (size_t size = 0; size <= text.size(); ++size) ::close(server.send(text.substr(0, size)));
  EXPECT_TRUE(server.comes_to_rest());
  EXPECT_EQ(server.ask(kChat, chat_body(false)), expected);
}

}  // namespace
}  // namespace nybble::test
