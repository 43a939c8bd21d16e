// Passes over a request's operands, shapes and options.

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "client/cli/elements.h"
#include "client/cli/repro/passes.h"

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
  const auto equal = [&](const std::string& output) { return output == name; };
  EraseIf(*request.mutable_tensors(), named);
  EraseIf(*request.mutable_scalars(), named);
  if (request.has_pointwise()) EraseIf(*request.mutable_pointwise()->mutable_outputs(), equal);
  if (request.has_reduction()) EraseIf(*request.mutable_reduction()->mutable_outputs(), equal);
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

// What a dimension stands for, as far as its place and its tensor's name tell.
std::string RoleOf(const v1::CompileKernelRequest& request, const v1::Tensor& tensor, int dim) {
  if (!request.has_attention()) return std::to_string(tensor.shape_size() - dim);
  std::string_view name = tensor.name();
  if (name.starts_with("grad_")) name.remove_prefix(5);
  const bool of_keys = name == "key" || name == "value";
  if (!of_keys && name != "query" && name != "out" && name != "lse" && name != "max_scores") {
    return fmt::format("{} {}", name, dim);
  }
  return dim == 2 && of_keys ? "keys" : std::to_string(dim);
}

// Those with the same size come first, and then those that also have the same role.
std::vector<std::pair<int64_t, Axis>> AxesOf(const v1::CompileKernelRequest& request) {
  std::map<std::pair<int64_t, std::string>, Axis> groups;
  for (int i = 0; i < request.tensors_size(); ++i) {
    const v1::Tensor& tensor = request.tensors(i);
    if (!LayoutOf(tensor).ok()) continue;
    for (int dim = 0; dim < tensor.shape_size(); ++dim) {
      if (tensor.shape(dim) <= 1) continue;
      groups[{-tensor.shape(dim), ""}].emplace(i, dim);
      groups[{-tensor.shape(dim), RoleOf(request, tensor, dim)}].emplace(i, dim);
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

// Those that are in front and have size 1.
void DropFirstDimension(Repro& repro) {
  v1::CompileKernelRequest& request = *repro.record.mutable_request();
  int rank = 0;
  for (const v1::Tensor& tensor : request.tensors()) rank = std::max(rank, tensor.shape_size());
  const auto stays = [&](const v1::Tensor& t) { return t.shape_size() == rank && t.shape(0) != 1; };
  if (rank < 2 || std::ranges::any_of(request.tensors(), stays)) return;
  for (v1::Tensor& tensor : *request.mutable_tensors()) {
    if (tensor.shape_size() != rank) continue;
    tensor.mutable_shape()->erase(tensor.shape().begin());
    if (!tensor.strides().empty()) tensor.mutable_strides()->erase(tensor.strides().begin());
  }
  if (!request.has_reduction()) return;
  for (int& dim : *request.mutable_reduction()->mutable_dims()) dim -= dim > 0;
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

// Whether attention's options, as they now are, leave a tensor without a use.
bool IsOrphan(const v1::CompileKernelRequest& request, const std::string& name) {
  const v1::Attention& attention = request.attention();
  if (name.ends_with("kv_num_blocks") || name.ends_with("kv_indices"))
    return !attention.has_block_mask();
  if (name == "lse") return !attention.return_lse() && !attention.backward();
  if (name == "max_scores") return !attention.return_max_scores();
  if (name == "grad_lse") return !attention.return_lse() || !attention.backward();
  const std::string of = name.starts_with("grad_") ? name.substr(5) : "";
  if (of == "query" || of == "key" || of == "value" || of == "out") return !attention.backward();
  return !of.empty() && FindTensor(request, of) &&
         std::ranges::count(attention.captured_gradients(), of) == 0;
}

}  // namespace

Edits DropOperands(const Repro& repro) {
  const v1::CompileKernelRequest& request = repro.record.request();
  std::vector<std::string> names;
  for (const v1::Tensor& tensor : request.tensors()) names.push_back(tensor.name());
  for (const v1::Scalar& scalar : request.scalars()) names.push_back(scalar.name());
  for (const std::string& name : request.pointwise().outputs()) names.push_back(name);
  for (const std::string& name : request.reduction().outputs()) names.push_back(name);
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
  for (int dim = 0; dim < request.build_block_mask().shape_size(); ++dim) {
    changes.emplace_back([dim](Repro& candidate) {
      v1::BuildBlockMask& builder = *candidate.record.mutable_request()->mutable_build_block_mask();
      builder.set_shape(dim, builder.shape(dim) - builder.shape(dim) / 2);
    });
  }
  if (request.has_pointwise() || request.has_reduction()) changes.emplace_back(DropFirstDimension);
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
  if (request.has_attention()) {
    const v1::CompileKernelRequest before = request;
    EraseIf(*request.mutable_tensors(),
            [&](const v1::Tensor& t) { return IsOrphan(before, t.name()); });
    // The forward pass makes them again.
    for (const char* name : {"out", "lse"}) repro.attachments.erase(InputName(name));
  }
  std::erase_if(repro.attachments, [&](const auto& attachment) {
    return std::ranges::none_of(request.tensors(), [&](const v1::Tensor& tensor) {
      return InputName(tensor.name()) == attachment.first;
    });
  });
  if (!repro.record.has_launch() || request.has_build_block_mask()) return;
  EraseIf(*repro.record.mutable_launch()->mutable_scalars(), [&](const auto& scalar) {
    return std::ranges::count(request.scalars(), scalar.name(), &v1::Scalar::name) == 0;
  });
}

}  // namespace kcd::cli
