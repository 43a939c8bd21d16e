#include "client/cpp/tuning/selection.h"

#include <algorithm>
#include <numeric>

namespace kcd::client {
namespace {

constexpr int kScreeningRounds = 6;
// After this many rounds, a candidate is dropped if its best time is over kPruneRatio times the
// best of all, or if it is not among the kMostSurvivors fastest. The default is never dropped.
constexpr int kRoundsBeforePruning = 2;
constexpr double kPruneRatio = 1.15;
constexpr size_t kMostSurvivors = 5;

// The leader is confirmed in this many groups of default, leader, leader, default, in which a
// steady drift cancels. It may lose one group, and its median ratio to the default must be at most
// kClearWin.
constexpr size_t kGroups = 8;
constexpr double kClearWin = 0.98;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
}

absl::StatusOr<std::vector<double>> Screen(std::vector<size_t>& remaining, const TimeRound& round) {
  std::vector<std::vector<double>> times(remaining.size());
  const auto best = [&](size_t candidate) { return std::ranges::min(times[candidate]); };
  const auto medians = [&] {
    std::vector<double> each(times.size());
    std::ranges::transform(times, each.begin(), Median);
    return each;
  };
  for (int round_number = 1; round_number <= kScreeningRounds && remaining.size() > 1;
       ++round_number) {
    KCD_ASSIGN_OR_RETURN(const std::vector<double> seconds, round(remaining));
    for (size_t turn = 0; turn < remaining.size(); ++turn)
      times[remaining[turn]].push_back(seconds[turn]);
    // Reversing the order gives every candidate the same mean position over two rounds, so drift
    // favours none.
    std::ranges::reverse(remaining);
    if (round_number != kRoundsBeforePruning) continue;
    const double limit = kPruneRatio * best(std::ranges::min(remaining, {}, best));
    std::vector<double> ranking = medians();
    std::ranges::sort(ranking);
    const double cut = ranking[std::min(kMostSurvivors, ranking.size()) - 1];
    std::erase_if(remaining, [&](size_t candidate) {
      return candidate != 0 && (best(candidate) > limit || Median(times[candidate]) > cut);
    });
  }
  return medians();
}

}  // namespace

absl::StatusOr<Selection> SelectFastest(size_t candidates, const TimeRound& round) {
  std::vector<size_t> remaining(candidates);
  std::iota(remaining.begin(), remaining.end(), 0);
  Selection selection;
  KCD_ASSIGN_OR_RETURN(selection.seconds,
                       candidates == 1 ? round(remaining) : Screen(remaining, round));
  const size_t leader = std::ranges::min(remaining, {}, [&](size_t candidate) {
    return std::pair(selection.seconds[candidate], candidate);
  });
  if (leader == 0) return selection;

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
  selection.seconds[leader] = ratio * selection.seconds[0];
  const auto lost = std::ranges::count_if(ratios, [](double each) { return each >= 1; });
  if (ratio <= kClearWin && lost <= 1) selection.winner = leader;
  return selection;
}

}  // namespace kcd::client
