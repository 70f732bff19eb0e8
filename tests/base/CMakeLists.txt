nybble_test(base
  SOURCES atomic_file_test.cpp base_test.cpp json_object_test.cpp terminal_test.cpp work_pool_test.cpp
  USES nybble_base PkgConfig::numa)
