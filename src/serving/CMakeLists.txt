nybble_layer(serving
  SOURCES chat_messages.cpp conversation.cpp dispatcher.cpp engine_loop.cpp generation.cpp job.cpp json_text.cpp
          metrics.cpp prompt_input.cpp reply.cpp request_error.cpp request_fields.cpp request_memory.cpp
          served_model.cpp shared_text.cpp token_texts.cpp
  USES nybble_engine)
