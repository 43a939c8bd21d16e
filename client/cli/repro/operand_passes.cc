// Passes over a request's operands, shapes and options.

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "client/cli/repro/passes.h"
#include "client/cli/support/elements.h"
#include "kernels/tools/tools.h"
#include "proto/support/kind.h"

namespace kcd::cli {
namespace {

namespace pb = google::protobuf;
using client::Layout;
using client::repro::InputName;
using Change = std::function<void(Repro&)>;

// Changes are made from the last to the first, so that one that removes an element leaves the
// places of those before it alone.
Edits Offer(const Repro& repro, std::vector<Change> changes, bool combine) {
  const size_t count = changes.size();
  const auto make = [&repro, changes = std::move(changes)](size_t begin, size_t end) {
    Repro candidate = repro;
    while (end-- > begin) changes[end](candidate);
    return candidate;
  };
  return {count, make, combine};
}

template <class Items, class Test>
void EraseIf(Items& items, const Test& test) {
  items.erase(std::remove_if(items.begin(), items.end(), test), items.end());
}

void DropOperand(Repro& repro, const std::string& name) {
  v1::CompileKernelRequest& request = *repro.record.mutable_request();
  const auto named = [&](const auto& operand) { return operand.name() == name; };
  EraseIf(*request.mutable_tensors(), named);
  EraseIf(*request.mutable_scalars(), named);
  std::vector<std::string> outputs = OutputNames(request);
  std::erase(outputs, name);
  SetOutputNames(outputs, request);
}

// Lays a tensor out anew, as the part of its old memory that `view` sees from `start` on.
void Relay(Repro& repro, v1::Tensor& tensor, const Layout& view, int64_t start,
           const std::vector<int64_t>& strides) {
  const std::string* memory = repro.Find(InputName(tensor.name()));
  const int64_t extent = *client::ExtentBytes(view);
  start *= view.element_bytes;
  if (memory && start + extent <= std::ssize(*memory)) {
    // A broadcast dimension that stays so is copied once.
    Layout from = view;
    for (size_t dim = 0; dim < strides.size(); ++dim) {
      if (strides[dim] == 0) from.sizes[dim] = std::min<int64_t>(from.sizes[dim], 1);
    }
    const std::string elements = Gather(std::string_view(*memory).substr(start, extent), from);
    repro.Attach(InputName(tensor.name()),
                 Scatter(elements, {view.element_bytes, from.sizes, strides}));
  }
  tensor.mutable_shape()->Assign(view.sizes.begin(), view.sizes.end());
  tensor.clear_strides();
  if (strides != client::ContiguousStrides(view.sizes)) {
    tensor.mutable_strides()->Assign(strides.begin(), strides.end());
  }
}

// Strides for `sizes` that keep the order of `old`'s, its broadcast dimensions, and its gaps.
std::vector<int64_t> StridesLike(const Layout& old, const std::vector<int64_t>& sizes) {
  std::vector<size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](size_t dim) { return std::pair(old.strides[dim], sizes.size() - dim); });
  std::vector<int64_t> strides(sizes.size());
  int64_t next = 1, old_next = 1;
  for (const size_t dim : order) {
    if (old.strides[dim] == 0) continue;
    const int64_t gap = old.sizes[dim] > 1 ? std::max<int64_t>(old.strides[dim] - old_next, 0) : 0;
    strides[dim] = next + gap;
    next = strides[dim] * std::max<int64_t>(sizes[dim], 1);
    if (old.sizes[dim] > 1) old_next = old.strides[dim] * old.sizes[dim];
  }
  return strides;
}

// Dimensions that have one size and may have to keep it, each as a tensor's index and its own.
using Axis = std::set<std::pair<int, int>>;

// Those with the same size come first, and then those that also have the same role.
std::vector<std::pair<int64_t, Axis>> AxesOf(const v1::CompileKernelRequest& request) {
  std::map<std::pair<int64_t, std::string>, Axis> groups;
  for (int i = 0; i < request.tensors_size(); ++i) {
    const v1::Tensor& tensor = request.tensors(i);
    if (!LayoutOf(tensor).ok()) continue;
    for (int dim = 0; dim < tensor.shape_size(); ++dim) {
      if (tensor.shape(dim) <= 1) continue;
      groups[{-tensor.shape(dim), ""}].emplace(i, dim);
      groups[{-tensor.shape(dim), tools::ToolsFor(request).RoleOf(tensor, dim)}].emplace(i, dim);
    }
  }
  std::vector<std::pair<int64_t, Axis>> axes;
  for (const auto& [key, axis] : groups) {
    if (axes.empty() || axes.back().second != axis) axes.emplace_back(-key.first, axis);
  }
  return axes;
}

void Slice(Repro& repro, const Axis& axis, int64_t first, int64_t length) {
  for (const auto& [index, dim] : axis) {
    v1::Tensor& tensor = *repro.record.mutable_request()->mutable_tensors(index);
    const Layout old = *LayoutOf(tensor);
    Layout view = old;
    view.sizes[dim] = length;
    Relay(repro, tensor, view, first * old.strides[dim], StridesLike(old, view.sizes));
  }
}

// Every field that is set, but for those that other passes see to. `path` leads to `message`.
void AddOptions(const pb::Message& message, const std::vector<const pb::FieldDescriptor*>& path,
                std::vector<Change>& changes) {
  static const std::set<std::string> kSpared = {"tensors", "scalars", "target", "call", "code",
                                                "outputs", "name",    "dims",   "shape"};
  std::vector<const pb::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (kSpared.contains(std::string(field->name()))) continue;
    if (field->real_containing_oneof() && field->message_type()) {
      AddOptions(message.GetReflection()->GetMessage(message, field), {field}, changes);
      continue;
    }
    // A tree goes whole only once its files have gone one by one.
    const auto* source = dynamic_cast<const v1::Source*>(&message);
    if (source && field->name() == "tree" && !source->tree().files().empty()) {
      AddOptions(source->tree(), {path[0], field}, changes);
      continue;
    }
    const int count = field->is_repeated() ? message.GetReflection()->FieldSize(message, field) : 1;
    for (int element = 0; element < count; ++element) {
      changes.emplace_back([=](Repro& repro) {
        pb::Message* owner = repro.record.mutable_request();
        for (const auto* step : path) owner = owner->GetReflection()->MutableMessage(owner, step);
        const pb::Reflection& reflection = *owner->GetReflection();
        if (!field->is_repeated()) return reflection.ClearField(owner, field);
        for (int i = element + 1; i < reflection.FieldSize(*owner, field); ++i) {
          reflection.SwapElements(owner, field, i - 1, i);
        }
        reflection.RemoveLast(owner, field);
      });
    }
  }
}

}  // namespace

Edits DropOperands(const Repro& repro) {
  const v1::CompileKernelRequest& request = repro.record.request();
  std::vector<std::string> names;
  for (const v1::Tensor& tensor : request.tensors()) names.push_back(tensor.name());
  for (const v1::Scalar& scalar : request.scalars()) names.push_back(scalar.name());
  for (const std::string& name : OutputNames(request)) names.push_back(name);
  std::vector<Change> changes;
  changes.reserve(names.size());
  for (const std::string& name : names) {
    changes.emplace_back([name](Repro& candidate) { DropOperand(candidate, name); });
  }
  return Offer(repro, std::move(changes), true);
}

Edits DropOptions(const Repro& repro) {
  std::vector<Change> changes;
  AddOptions(repro.record.request(), {}, changes);
  if (!repro.record.launch().aliases().empty()) {
    changes.emplace_back(
        [](Repro& candidate) { candidate.record.mutable_launch()->clear_aliases(); });
  }
  return Offer(repro, std::move(changes), true);
}

// The inputs keep their values, and what fails may lie in either half.
Edits ShrinkShapes(const Repro& repro) {
  const v1::CompileKernelRequest& request = repro.record.request();
  std::vector<Change> changes;
  for (const auto& [size, axis] : AxesOf(request)) {
    std::vector<std::pair<int64_t, int64_t>> slices = {
        {0, 1}, {0, size / 2}, {size / 2, size - size / 2}};
    for (int64_t less = size / 4; less > 0; less /= 2) slices.emplace_back(0, size - less);
    slices.emplace_back(0, size - 1);
    for (const auto& slice : slices) {
      changes.emplace_back([slice, axis = axis](Repro& candidate) {
        Slice(candidate, axis, slice.first, slice.second);
      });
    }
  }
  for (const auto& edit : tools::ToolsFor(request).ShapeEdits(request)) {
    changes.emplace_back([edit](Repro& candidate) { edit(*candidate.record.mutable_request()); });
  }
  return Offer(repro, std::move(changes), false);
}

Edits PlainLayouts(const Repro& repro) {
  std::vector<Change> changes;
  for (int i = 0; i < repro.record.request().tensors_size(); ++i) {
    const v1::Tensor& tensor = repro.record.request().tensors(i);
    const auto own = [i](Repro& of) -> v1::Tensor& {
      return *of.record.mutable_request()->mutable_tensors(i);
    };
    if (tensor.alignment() != 0)
      changes.emplace_back([own](Repro& of) { own(of).clear_alignment(); });
    const absl::StatusOr<Layout> layout = LayoutOf(tensor);
    if (!layout.ok() || tensor.strides().empty()) continue;
    // Spelling out a broadcast tensor could take any amount of memory.
    const std::vector<int64_t> plain = client::ContiguousStrides(layout->sizes);
    const auto bytes = client::ExtentBytes({layout->element_bytes, layout->sizes, plain});
    if (!bytes || *bytes > std::max<int64_t>(*client::ExtentBytes(*layout), 1 << 20)) continue;
    changes.emplace_back([=](Repro& of) { Relay(of, own(of), *layout, 0, plain); });
  }
  return Offer(repro, std::move(changes), true);
}

void Tidy(Repro& repro) {
  v1::CompileKernelRequest& request = *repro.record.mutable_request();
  const tools::KindTools& kind = tools::ToolsFor(request);
  const v1::CompileKernelRequest before = request;
  EraseIf(*request.mutable_tensors(),
          [&](const v1::Tensor& tensor) { return kind.IsUnused(before, tensor.name()); });
  // The forward pass makes them again.
  for (const std::string& name : kind.SavedResults()) repro.attachments.erase(InputName(name));
  std::erase_if(repro.attachments, [&](const auto& attachment) {
    return std::ranges::none_of(request.tensors(), [&](const v1::Tensor& tensor) {
      return InputName(tensor.name()) == attachment.first;
    });
  });
  if (!repro.record.has_launch()) return;
  const std::map<std::string, double> implied = ImpliedScalars(request);
  EraseIf(*repro.record.mutable_launch()->mutable_scalars(), [&](const auto& scalar) {
    return !implied.contains(scalar.name()) &&
           std::ranges::count(request.scalars(), scalar.name(), &v1::Scalar::name) == 0;
  });
}

}  // namespace kcd::cli
