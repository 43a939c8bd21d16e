#include "client/cpp/tuning/calls.h"

#include <iterator>

#include "proto/support/values.h"

namespace kcd::client {
namespace {

template <class Send>
auto Ask(Connection& connection, const Send& send) -> decltype(send(std::declval<Channel&>())) {
  decltype(send(std::declval<Channel&>())) answer = absl::UnavailableError("");
  if (const auto channel = connection.LastUsed()) answer = send(*channel);
  // A user's own daemon exits when it is idle.
  if (absl::IsUnavailable(answer.status())) {
    KCD_ASSIGN_OR_RETURN(const auto channel, connection.Reach());
    answer = send(*channel);
  }
  if (!absl::IsUnimplemented(answer.status())) return answer;
  return absl::UnimplementedError("the daemon is older than tuning; upgrade it");
}

template <class Item>
std::vector<Item> Take(google::protobuf::RepeatedPtrField<Item>* items) {
  return {std::make_move_iterator(items->begin()), std::make_move_iterator(items->end())};
}

}  // namespace

absl::StatusOr<std::vector<v1::Candidate>> CompileCandidates(
    Connection& connection, const v1::CompileKernelRequest& request, const Hooks& hooks) {
  v1::CompileCandidatesRequest call;
  *call.mutable_request() = request;
  call.mutable_request()->mutable_call()->set_plan_version(kPlanVersion);
  KCD_ASSIGN_OR_RETURN(auto response, Ask(connection, [&](const Channel& channel) {
                         return channel.CompileCandidates(call, hooks);
                       }));
  return Take(response.mutable_candidates());
}

absl::StatusOr<std::vector<v1::TuningRecord>> ListTuningRecords(Connection& connection,
                                                                const Hooks& hooks) {
  KCD_ASSIGN_OR_RETURN(auto response, Ask(connection, [&](const Channel& channel) {
                         return channel.ListTuningRecords(hooks);
                       }));
  return Take(response.mutable_records());
}

absl::Status StoreTuningRecords(Connection& connection,
                                const std::vector<v1::TuningRecord>& records, bool publish,
                                const Hooks& hooks) {
  v1::StoreTuningRecordsRequest call;
  call.mutable_records()->Add(records.begin(), records.end());
  call.set_publish(publish);
  return Ask(connection,
             [&](const Channel& channel) { return channel.StoreTuningRecords(call, hooks); })
      .status();
}

}  // namespace kcd::client
