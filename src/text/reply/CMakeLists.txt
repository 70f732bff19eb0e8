target_sources(nybble_text PRIVATE
  choose_syntax.cpp end_tokens.cpp granite_thoughts.cpp harmony.cpp muse_messages.cpp reply_splitter.cpp reply_writer.cpp
  tag_reader.cpp tag_scanner.cpp think_tags.cpp thought_channel.cpp
  calls/bare_json.cpp calls/call_parser.cpp calls/elements.cpp calls/gemma.cpp calls/glm.cpp calls/json_call.cpp
  calls/json_text.cpp calls/minimax.cpp calls/mistral.cpp calls/python_literals.cpp calls/pythonic.cpp
  calls/sections.cpp calls/tagged_json.cpp calls/tool_schemas.cpp calls/xml_arguments.cpp)
