#include "client/cpp/tuning/contest.h"

#include <algorithm>
#include <numeric>

namespace kcd::client {
namespace {

constexpr int kHeats = 6;
// After this many, an entrant whose best time is so much more than the best of all is out, and so
// is one that is not among the few fastest. The default stays.
constexpr int kOpenHeats = 2;
constexpr double kHopeless = 1.15;
constexpr size_t kQualifiers = 5;

// The final is this many groups of default, leader, leader, default, in which a steady drift
// cancels. The leader may lose one group, and at the median must take at most this of the time.
constexpr size_t kGroups = 8;
constexpr double kClearWin = 0.98;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

absl::StatusOr<std::vector<double>> HoldHeats(std::vector<size_t>& field, const Round& round) {
  std::vector<std::vector<double>> times(field.size());
  const auto best = [&](size_t entrant) { return std::ranges::min(times[entrant]); };
  const auto medians = [&] {
    std::vector<double> each(times.size());
    std::ranges::transform(times, each.begin(), Median);
    return each;
  };
  for (int heat = 1; heat <= kHeats && field.size() > 1; ++heat) {
    KCD_ASSIGN_OR_RETURN(const std::vector<double> seconds, round(field));
    for (size_t turn = 0; turn < field.size(); ++turn) times[field[turn]].push_back(seconds[turn]);
    // Over two heats, each entrant's turns are then equally late on average.
    std::ranges::reverse(field);
    if (heat != kOpenHeats) continue;
    const double limit = kHopeless * best(std::ranges::min(field, {}, best));
    std::vector<double> ranking = medians();
    std::ranges::sort(ranking);
    const double cut = ranking[std::min(kQualifiers, ranking.size()) - 1];
    std::erase_if(field, [&](size_t entrant) {
      return entrant != 0 && (best(entrant) > limit || Median(times[entrant]) > cut);
    });
  }
  return medians();
}

}  // namespace

absl::StatusOr<Standings> HoldContest(size_t entrants, const Round& round) {
  std::vector<size_t> field(entrants);
  std::iota(field.begin(), field.end(), 0);
  Standings standings;
  KCD_ASSIGN_OR_RETURN(standings.seconds, entrants == 1 ? round(field) : HoldHeats(field, round));
  const size_t leader = std::ranges::min(
      field, {}, [&](size_t entrant) { return std::pair(standings.seconds[entrant], entrant); });
  if (leader == 0) return standings;

  std::vector<size_t> order;
  for (size_t group = 0; group < kGroups; ++group)
    order.insert(order.end(), {0, leader, leader, 0});
  KCD_ASSIGN_OR_RETURN(const std::vector<double> seconds, round(order));
  std::vector<double> ratios;
  for (size_t at = 0; at < seconds.size(); at += 4) {
    const double of_default = seconds[at] + seconds[at + 3];
    ratios.push_back(of_default > 0 ? (seconds[at + 1] + seconds[at + 2]) / of_default : 1);
  }
  const double ratio = Median(ratios);
  standings.seconds[leader] = ratio * standings.seconds[0];
  const auto lost = std::ranges::count_if(ratios, [](double each) { return each >= 1; });
  if (ratio <= kClearWin && lost <= 1) standings.winner = leader;
  return standings;
}

}  // namespace kcd::client
