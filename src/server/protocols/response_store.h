#pragma once

// Keeps the latest responses in memory, for previous_response_id and for GET /v1/responses/ID. The server owns one; a
// response's writer adds to it, and read_response() looks in it. Safe from any thread.

#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <string>

#include "server/protocols/json_text.h"

namespace nybble::server {

struct StoredResponse {
  SharedText json;
  JsonList items;  // of the whole conversation, up to and with its output, so that it needs no earlier entry
};

class ResponseStore {
 public:
  explicit ResponseStore(uint64_t budget) : budget_(budget) {}

  bool is_on() const { return budget_ > 0; }
  // The oldest entries make room. One that would take over a quarter of the budget is not kept.
  void add(const std::string& id, StoredResponse response);
  // Both throw a RequestError for an id that is not here.
  StoredResponse find(const std::string& id) const;
  void erase(const std::string& id);

 private:
  struct Entry {
    std::string id;
    StoredResponse response;
    uint64_t bytes;
  };
  using Place = std::list<Entry>::const_iterator;

  Place place_of(const std::string& id) const;
  void drop(Place place);

  uint64_t budget_;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;  // the oldest first
  std::map<std::string, Place> by_id_;
  uint64_t bytes_ = 0;
};

}  // namespace nybble::server
