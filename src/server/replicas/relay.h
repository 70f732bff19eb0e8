#pragma once

// A client's request while a replica works on it: passes the answer on as it comes, and ends it in the protocol's words
// if the replica dies. The front starts one for each request that it does not answer itself.

#include "server/replicas/balancer.h"
#include "server/replicas/call.h"

namespace nybble::server {

// The request counts in the balancer until it ends. It may outlive the front, which is why that is shared.
void start_relay(HttpServer& http, std::shared_ptr<Exchange> exchange, Descriptor socket, int replica,
                 std::vector<PromptKey> keys, std::shared_ptr<Balancer> balancer,
                 std::shared_ptr<RequestMemory> memory);

}  // namespace nybble::server
