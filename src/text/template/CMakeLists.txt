target_sources(nybble_text PRIVATE
  access.cpp budget.cpp characters.cpp chat_prompt.cpp chat_template.cpp control_tokens.cpp expression_parser.cpp
  filters.cpp functions.cpp harmony_prompt.cpp harmony_tools.cpp history.cpp interpreter.cpp lexer.cpp loop.cpp
  methods.cpp operators.cpp parser.cpp predicates.cpp printing.cpp request.cpp request_parts.cpp resolver.cpp
  rewrites.cpp sequence_filters.cpp text_operations.cpp value.cpp)
