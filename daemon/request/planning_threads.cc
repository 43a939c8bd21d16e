#include "daemon/request/planning_threads.h"

#include <utility>

namespace kcd {
namespace {

// A small request can take long too, so a client has only this many of the ordinary threads at
// once.
constexpr int kMostThreadsOfClient = 2;

}  // namespace

void PlanningThreads::PostLarge(Work work) {
  for_large_.Post([this, work = std::move(work)] { work(for_large_); });
}

void PlanningThreads::PostSmall(std::string client, Work work) {
  ordinary_.Post([this, client = std::move(client), work = std::move(work)] {
    if (Count(client, +1) <= kMostThreadsOfClient) {
      work(ordinary_);
    } else {
      PostLarge(work);
    }
    Count(client, -1);
  });
}

int PlanningThreads::Count(const std::string& client, int change) {
  const std::scoped_lock lock(mutex_);
  const int count = busy_[client] += change;
  if (count == 0) busy_.erase(client);
  return count;
}

}  // namespace kcd
