add_subdirectory(protocols)

nybble_layer(server
  SOURCES access.cpp access_log.cpp connection.cpp gate.cpp http.cpp json_response.cpp origin.cpp page.cpp
          server.cpp tls.cpp transport.cpp
          replicas/balancer.cpp replicas/call.cpp replicas/front.cpp replicas/merged_metrics.cpp replicas/process.cpp
          replicas/prompt_keys.cpp replicas/relay.cpp replicas/supervisor.cpp
  USES nybble_protocols
  PRIVATE_USES Boost::headers OpenSSL::SSL)
target_compile_definitions(nybble_server PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")
# Otherwise Asio's calls return their error code as well as setting it, and clang-tidy wants both looked at.
set_source_files_properties(connection.cpp http.cpp transport.cpp replicas/call.cpp
                            PROPERTIES COMPILE_DEFINITIONS BOOST_ASIO_NO_DEPRECATED)
foreach(file index.html style.css api.js chat.js dom.js explain.js load.js main.js markdown.js pictures.js)
  nybble_embed_file(nybble_server page/${file})
endforeach()
nybble_embed_file(nybble_server ${MARKED_JS})
