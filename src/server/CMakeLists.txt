nybble_layer(server
  SOURCES
    access.cpp api_error.cpp connection.cpp dispatcher.cpp engine_loop.cpp generation.cpp http.cpp json_text.cpp
    metrics.cpp origin.cpp request_memory.cpp shared_text.cpp server.cpp
    chat.cpp chat_messages.cpp choices_writer.cpp completions.cpp conversation.cpp generate.cpp job.cpp model_routes.cpp
    prompt_input.cpp reply.cpp request_fields.cpp response_writer.cpp responses.cpp served_model.cpp token_texts.cpp
  USES nybble_engine
  PRIVATE_USES Boost::headers)
target_compile_definitions(nybble_server PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
# Otherwise Asio's calls return their error code as well as setting it, and clang-tidy wants both looked at.
set_source_files_properties(connection.cpp http.cpp PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
nybble_embed_file(nybble_server page.html)
