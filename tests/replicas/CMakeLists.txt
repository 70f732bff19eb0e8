nybble_test(replicas SOURCES balancer_test.cpp shares_test.cpp USES nybble_cli nybble_server)
