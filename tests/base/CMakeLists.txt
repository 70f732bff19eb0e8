nybble_test(base SOURCES base_test.cpp USES nybble_base PkgConfig::numa)
