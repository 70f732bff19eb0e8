// make_job() on typed requests alone, as a new protocol would call it.

#include <gmock/gmock.h>

#include "serving/generation_request.h"
#include "support/chat_model.h"

namespace nybble::test {
namespace {

using testing::HasSubstr;

class TypedRequest : public testing::Test {
 protected:
  Job job_of(GenerationRequest request) const { return make_job(model_, std::move(request), nullptr); }
  const ServedModel& model() const { return model_; }

  static GenerationRequest chat_with(const Json& definition) {
    Conversation conversation;
    conversation.messages = {{"user", "hi"}};
    conversation.tools = {{"f"}, {"g"}};
    conversation.tools[0].definition = definition;
    conversation.tools[1].definition = Json::object();
    return {.input = conversation, .truncation = {.max_tokens = 8}, .stopping = {.max_tokens = 4}};
  }

 private:
  ChatModel folder_;
  ServedModel model_{"model", folder_.path(), folder_.path(), {}, {.context = 1024, .vocabulary = kChatVocabulary}};
};

TEST_F(TypedRequest, ChoicesCountTheirSeedsUpAndShareThePromptsScores) {
  const Job job = job_of({.input = std::vector<PromptInput>{{.tokens = {1, 2, 3}, .came_as_ids = true}},
                          .truncation = {.max_tokens = 2},
                          .choices = 2,
                          .sampling = {.temperature = 0.5F, .seed = 7},
                          .stopping = {.default_max_tokens = 16, .tokens = {9}, .ignores_end_tokens = true},
                          .reporting = {.prompt_logprobs = 1}});
  ASSERT_EQ(job.requests.size(), 2);
  const SamplingParams& second = job.requests[1].sampling;
  EXPECT_EQ(job.requests[1].prompt, (std::vector<int32_t>{2, 3}));
  EXPECT_EQ(std::tuple(second.temperature, second.top_p, second.seed, second.max_tokens),
            std::tuple(0.5F, 1.0F, 8U, 16));
  EXPECT_EQ(second.stop_token_ids, std::vector<int32_t>{9});
  EXPECT_EQ(job.requests[0].sampling.prompt_logprobs, 1);
  EXPECT_FALSE(second.prompt_logprobs);
}

TEST_F(TypedRequest, AConversationReachesTheTemplateInTransformersShapes) {
  Conversation conversation{
      .messages = {{"user", "hi"}, {.role = "assistant", .calls = {{"1", "f", R"({"a":1})"}}}, {"tool", "done"}}};
  const std::string prompt = model().decode(job_of({.input = conversation}).requests[0].prompt);
  EXPECT_THAT(prompt,
              HasSubstr(R"(<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call></s><s>tool:done</s><s>)"));
}

TEST_F(TypedRequest, OnlyAForcedCallGetsAGrammar) {
  GenerationRequest request = chat_with(Json::object());
  EXPECT_FALSE(job_of(request).requests[0].constraint);
  auto& conversation = std::get<Conversation>(request.input);
  conversation.tool_choice = {ToolChoice::Mode::kNamed, {1}};
  EXPECT_EQ(conversation.callable_tools()->dump(), R"([{"type":"function","function":{"name":"g","description":""}}])");
  EXPECT_TRUE(job_of(request).requests[0].constraint);
}

TEST_F(TypedRequest, ToolsAreChargedForWhatTheyHold) {
  const auto bytes = [&](const Json& value) { return job_of(chat_with({{"notes", value}})).memory.bytes(); };
  const uint64_t least = bytes("");
  EXPECT_EQ(bytes(std::string(1000, 'x')), least + 1000);
  EXPECT_GE(bytes(std::vector<int>(1000)), least + 1000 * sizeof(Json));
}

}  // namespace
}  // namespace nybble::test
