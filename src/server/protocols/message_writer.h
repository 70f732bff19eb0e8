#pragma once

// The content blocks and events of Anthropic's Messages API, for read_anthropic_message().

#include "serving/reply.h"

namespace nybble::server {

std::unique_ptr<ProtocolWriter> message_writer(bool streams);

}  // namespace nybble::server
