target_sources(nybble_text PRIVATE
  choose_syntax.cpp end_tokens.cpp harmony.cpp reply_splitter.cpp reply_writer.cpp tag_reader.cpp tag_scanner.cpp
  think_tags.cpp thought_channel.cpp
  calls/bare_json.cpp calls/call_parser.cpp calls/gemma.cpp calls/hermes.cpp calls/json_call.cpp calls/json_text.cpp
  calls/kimi.cpp calls/minimax.cpp calls/qwen3_coder.cpp calls/tool_schemas.cpp calls/xml_arguments.cpp)
