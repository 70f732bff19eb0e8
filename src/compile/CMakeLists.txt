nybble_layer(compile
  SOURCES adapters.cpp
          buffers.cpp chains.cpp fuse.cpp memory_plan.cpp model.cpp neighbours.cpp place.cpp select.cpp shard.cpp shard_axes.cpp
          shared_experts.cpp simplify.cpp
  USES nybble_cache nybble_registry)
