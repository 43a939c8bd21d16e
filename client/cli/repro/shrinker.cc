#include "client/cli/repro/shrinker.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <set>

#include "base/sha256.h"
#include "client/cli/repro/passes.h"
#include "client/cli/repro/sameness.h"
#include "client/cpp/repro/recorder.h"

namespace kcd::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Depth = Runner::Depth;

// Each launch is a process, with a context on the GPU.
constexpr size_t kMostLaunches = 8;

Digest DigestOf(Repro repro) {
  Tidy(repro);
  Sha256 sum;
  sum.AddField(client::repro::ReadableText(repro.record.request()));
  sum.AddField(client::repro::ReadableText(repro.record.launch()));
  for (const auto& [name, bytes] : repro.attachments) sum.AddField(name).AddField(*bytes);
  return sum.Finish();
}

class Shrinker {
 public:
  Shrinker(const Runner& runner, const Search& search) : runner_(runner), search_(search) {}

  absl::StatusOr<Shrunk> Run(Repro repro) {
    if (search_.time_limit.count() > 0) deadline_ = Clock::now() + search_.time_limit;
    const absl::Status begun = Begin(std::move(repro));
    if (!begun.ok() && Clock::now() > deadline_) {
      return absl::DeadlineExceededError(
          "the time to shrink it ran out at the first try; give it more");
    }
    KCD_RETURN_IF_ERROR(begun);
    KCD_RETURN_IF_ERROR(Announce(true));
    jobs_ = search_.jobs > 0 ? search_.jobs : runner_.Workers();
    if (search_.jobs == 0 && depth_ == Depth::kLaunch) jobs_ = std::min(jobs_, kMostLaunches);

    // The costlier passes get a turn only when the others find nothing.
    const std::vector<std::vector<Pass>> tiers = Tiers();
    for (size_t tier = 0; tier < tiers.size() && !Stopped();) {
      const size_t before = improvements_;
      for (const Pass& pass : tiers[tier]) KCD_RETURN_IF_ERROR(Exhaust(pass, /*once=*/tier > 0));
      tier = improvements_ > before ? 0 : tier + 1;
    }
    return Shrunk{best_, tried_, !Stopped()};
  }

 private:
  std::vector<std::vector<Pass>> Tiers() const {
    if (best_.record.request().has_source()) {
      return {{DropOptions, DropLines, DropBlocks, ZeroValues, DropOperands, ShrinkShapes,
               PlainLayouts},
              {DropRunsOfLines, ZeroNames},
              {DropTokens}};
    }
    const Pass bake = [this](const Repro& repro) -> Edits {
      if (depth_ != Depth::kLaunch) return {};
      return BakeOperations(repro, [this](Repro part) {
        return runner_.Compute(std::move(part), {.interrupted = [this] { return Stopped(); }});
      });
    };
    // Code that is refused may not parse, or may go wrong where no output depends on it.
    if (compile_failure_ && compile_failure_->kind() == Failure::KIND_REFUSED) {
      return {{DropOptions, DropLines, BypassOperations, DropOperands, ShrinkShapes, PlainLayouts},
              {ReplaceOperations},
              {DropRunsOfLines, DropTokens}};
    }
    // Shapes come first: they seldom cost a compile, and make every later launch cheaper.
    return {{ShrinkShapes, DropOptions, DropOperands, BypassOperations, PlainLayouts},
            {ReplaceOperations},
            {bake}};
  }

  bool Stopped() const {
    return Clock::now() > deadline_ || (search_.interrupted && search_.interrupted());
  }

  absl::Status Begin(Repro repro) {
    const bool had_artifact = repro.attachments.erase(client::repro::kArtifact) > 0;
    const bool compile_only = search_.test || FailsAtCompile(repro.record.failure());
    const client::Hooks hooks{.interrupted = [this] { return Stopped(); }};
    KCD_ASSIGN_OR_RETURN(
        Outcome outcome,
        runner_.Try(repro, compile_only ? Depth::kCompile : Depth::kLaunch, hooks));
    const std::optional<Failure>& failure = outcome.failure;
    if (failure && FailsAtCompile(*failure)) compile_failure_ = failure;
    depth_ = search_.test || compile_failure_ ? Depth::kCompile : Depth::kLaunch;
    if (search_.test) {
      const absl::Status kept = search_.test(outcome.repro, hooks);
      if (absl::IsAborted(kept)) {
        return FailedPrecondition(
            "the test must exit with 0 for a file that still shows the problem, but for the repro "
            "as it is, {}",
            Message(kept));
      }
      KCD_RETURN_IF_ERROR(kept);
    } else if (!outcome.not_launched.ok()) {
      return FailedPrecondition(
          "it compiles, and cannot be launched: {}; --test gives a check of your own",
          Message(outcome.not_launched));
    } else if (!failure) {
      return FailedPrecondition(
          "it does not fail{} here, so there is nothing to shrink; --test "
          "gives a check of your own",
          had_artifact ? " when it is compiled anew" : "");
    } else if (repro.record.has_failure() &&
               !FailsAlike(repro.record.failure(), *failure, repro.record.request().has_source())) {
      return FailedPrecondition(
          "it fails in another way here than was recorded; see `kcdctl "
          "replay`, or remove the repro's `failure` to shrink this one: {}",
          failure->message());
    }
    best_ = std::move(outcome.repro);
    if (failure) *best_.record.mutable_failure() = *failure;
    best_.record.mutable_origin()->clear_compiler();
    client::repro::DescribeSetting(runner_.connection(), hooks, best_.record);
    seen_.insert(DigestOf(best_));
    return absl::OkStatus();
  }

  struct Verdict {
    std::optional<Digest> digest;
    // Set if it is to be kept.
    std::optional<Repro> repro;
  };

  absl::StatusOr<Verdict> Judge(std::optional<Repro> candidate, const client::Hooks& hooks) const {
    if (!candidate) return Verdict{};
    Tidy(*candidate);
    Verdict verdict{DigestOf(*candidate)};
    if (seen_.contains(*verdict.digest)) return Verdict{};
    absl::StatusOr<Outcome> outcome = runner_.Try(*std::move(candidate), depth_, hooks);
    if (absl::IsUnavailable(outcome.status())) return outcome.status();
    if (!outcome.ok()) return verdict;
    const std::optional<Failure>& failure = outcome->failure;
    const bool must_fail = compile_failure_ || !search_.test;
    const bool own_source = best_.record.request().has_source();
    if (failure ? !must_fail || !FailsAlike(best_.record.failure(), *failure, own_source)
                : must_fail) {
      return verdict;
    }
    if (failure) *outcome->repro.record.mutable_failure() = *failure;
    if (search_.test) {
      // A better candidate does not cut the user's test short, which may have things to tidy.
      absl::Status kept =
          search_.test(outcome->repro, {.interrupted = [this] { return Stopped(); }});
      if (absl::IsAborted(kept) || absl::IsCancelled(kept)) return verdict;
      if (!kept.ok()) return kept;
    }
    verdict.repro = std::move(outcome->repro);
    return verdict;
  }

  // Tries stretches of `length` edits from `position` on, one for each job. It takes the first that
  // is good, as trying them one by one would, and moves `position` up to that.
  absl::StatusOr<bool> TryBatch(const Edits& edits, size_t length, size_t& position) {
    std::atomic<size_t> first_good = SIZE_MAX;
    std::vector<std::future<absl::StatusOr<Verdict>>> futures;
    for (size_t begin = position; begin < edits.count && futures.size() < jobs_; begin += length) {
      futures.push_back(std::async(std::launch::async, [&, begin] {
        const client::Hooks hooks{.interrupted = [&] { return first_good < begin || Stopped(); }};
        auto verdict = Judge(edits.make(begin, std::min(begin + length, edits.count)), hooks);
        for (size_t known = first_good; verdict.ok() && verdict->repro && begin < known;) {
          if (first_good.compare_exchange_weak(known, begin)) break;
        }
        return verdict;
      }));
    }
    // They read what is changed below.
    for (const auto& future : futures) future.wait();
    for (auto& future : futures) {
      KCD_ASSIGN_OR_RETURN(Verdict verdict, future.get());
      if (verdict.digest) tried_ += seen_.insert(*verdict.digest).second;
      if (verdict.repro) {
        best_ = *std::move(verdict.repro);
        seen_.insert(DigestOf(best_));
        ++improvements_;
        return true;
      }
      position += length;
    }
    return false;
  }

  // Delta debugging: all of the edits at once, then each half, and so on down to single ones.
  absl::Status Exhaust(const Pass& pass, bool once) {
    Edits edits = pass(best_);
    for (size_t length = edits.combine ? edits.count : 1; edits.count > 0;
         length = (length + 1) / 2) {
      for (size_t position = 0; position < edits.count && !Stopped();) {
        KCD_ASSIGN_OR_RETURN(const bool improved, TryBatch(edits, length, position));
        KCD_RETURN_IF_ERROR(Announce(improved));
        if (improved && once) return absl::OkStatus();
        if (improved) edits = pass(best_);
      }
      if (length == 1) break;
    }
    return absl::OkStatus();
  }

  absl::Status Announce(bool is_new) const {
    return search_.progress ? search_.progress(best_, is_new, tried_) : absl::OkStatus();
  }

  const Runner& runner_;
  const Search& search_;
  Clock::time_point deadline_ = Clock::time_point::max();
  size_t jobs_ = 1;
  Depth depth_ = Depth::kCompile;
  // Of the repro as it was.
  std::optional<Failure> compile_failure_;

  Repro best_;
  std::set<Digest> seen_;
  size_t tried_ = 0;
  size_t improvements_ = 0;
};

}  // namespace

absl::StatusOr<Shrunk> Shrink(const Runner& runner, Repro repro, const Search& search) {
  return Shrinker(runner, search).Run(std::move(repro));
}

}  // namespace kcd::cli
