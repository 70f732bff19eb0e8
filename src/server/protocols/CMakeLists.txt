# A layer of its own, with no sockets in it: the C and Python libraries speak the same JSON.
nybble_layer(protocols
  SOURCES api_error.cpp chat.cpp chat_fields.cpp choices_writer.cpp completions.cpp generate.cpp json_text.cpp
          message_writer.cpp messages.cpp model_routes.cpp pooling.cpp request_fields.cpp response_store.cpp
          response_tools.cpp response_writer.cpp responses.cpp token_texts.cpp
  USES nybble_serving)
