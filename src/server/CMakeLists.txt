nybble_layer(server
  SOURCES access.cpp api_error.cpp connection.cpp http.cpp origin.cpp server.cpp
          chat.cpp choices_writer.cpp completions.cpp generate.cpp model_routes.cpp response_writer.cpp responses.cpp
  USES nybble_serving
  PRIVATE_USES Boost::headers)
target_compile_definitions(nybble_server PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
# Otherwise Asio's calls return their error code as well as setting it, and clang-tidy wants both looked at.
set_source_files_properties(connection.cpp http.cpp PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
nybble_embed_file(nybble_server page.html)
