nybble_test(faults SOURCES files_test.cpp injector.cpp library_test.cpp server_test.cpp
            USES nybble_capi nybble_cli nybble_server)
foreach(call fsync madvise mmap pwrite read recv recvmsg rename write)
  target_link_options(faults_test PRIVATE LINKER:--wrap=${call})
endforeach()
if(CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  target_link_options(faults_test PRIVATE LINKER:--allow-multiple-definition)  # its operator new wins
endif()
