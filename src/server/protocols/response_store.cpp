#include "server/protocols/response_store.h"

#include "serving/request_error.h"

namespace nybble::server {

void ResponseStore::add(const std::string& id, StoredResponse response) {
  constexpr uint64_t kEntryBytes = 512;
  const uint64_t bytes = kEntryBytes + response.json.size() + response.items.size();
  if (bytes > budget_ / 4) return;
  // Made apart, so that a lack of memory leaves the store as it was.
  std::list<Entry> added;
  added.push_back({id, std::move(response), bytes});
  const std::lock_guard lock(mutex_);
  if (!by_id_.emplace(id, added.begin()).second) return;
  entries_.splice(entries_.end(), added);
  bytes_ += bytes;
  while (bytes_ > budget_) drop(entries_.begin());
}

StoredResponse ResponseStore::find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  return place_of(id)->response;
}

void ResponseStore::erase(const std::string& id) {
  const std::lock_guard lock(mutex_);
  drop(place_of(id));
}

ResponseStore::Place ResponseStore::place_of(const std::string& id) const {
  const auto found = by_id_.find(id);
  if (found != by_id_.end()) return found->second;
  throw RequestError(RequestError::Kind::kUnknownResponse,
                     fmt::format("no response '{:.200}' is stored; the server keeps only the latest, up to "
                                 "--response-store-size",
                                 id));
}

void ResponseStore::drop(Place place) {
  bytes_ -= place->bytes;
  by_id_.erase(place->id);
  entries_.erase(place);
}

}  // namespace nybble::server
