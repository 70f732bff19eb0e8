target_sources(nybble_text PRIVATE
  access.cpp budget.cpp characters.cpp chat_template.cpp expression_parser.cpp filters.cpp functions.cpp
  interpreter.cpp lexer.cpp loop.cpp methods.cpp operators.cpp parser.cpp predicates.cpp printing.cpp request.cpp
  resolver.cpp
  sequence_filters.cpp text_operations.cpp value.cpp)
