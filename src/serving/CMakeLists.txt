nybble_layer(serving
  SOURCES attachments.cpp media_prompt.cpp pooling_request.cpp
          conversation.cpp dispatcher.cpp engine_loop.cpp generation.cpp job.cpp metrics.cpp prompt_input.cpp reply.cpp reply_constraints.cpp
          request_error.cpp request_memory.cpp served_model.cpp shared_text.cpp
  USES nybble_engine)
