nybble_layer(ranks SOURCES leader.cpp local_group.cpp mpi_binding.cpp mpi_group.cpp USES nybble_ops)
