nybble_layer(gpu SOURCES gemm_plan.cpp gpu_backend.cpp portable_kernel.cpp USES nybble_ops)
