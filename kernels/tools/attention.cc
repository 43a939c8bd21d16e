#include <algorithm>

#include "kernels/tools/kinds.h"

namespace kcd::tools {
namespace {

// Null if the request lists none of that name.
const v1::Tensor* FindTensor(const Request& request, std::string_view name) {
  const auto found = std::ranges::find(request.tensors(), name, &v1::Tensor::name);
  return found == request.tensors().end() ? nullptr : &*found;
}

bool IsBlockList(std::string_view name) {
  return name.ends_with("kv_num_blocks") || name.ends_with("kv_indices");
}

// Whether the tensor says where the request's sequences lie.
bool IsSequenceTable(const v1::Sequences& sequences, const std::string& name) {
  return name == sequences.query_starts() || name == sequences.query_lengths() ||
         name == sequences.key_starts() || name == sequences.key_lengths() ||
         name == sequences.key_entries() || name == sequences.page_table();
}

class AttentionTools : public KindTools {
 public:
  absl::Status Check(const reference::Evidence& evidence, reference::Tally& tally) const override {
    return reference::CheckAttention(evidence, tally);
  }

  bool MayBeRandom(const Request& request, const std::string& input) const override {
    if (IsSequenceTable(request.attention().sequences(), input)) return false;
    return !request.attention().has_block_mask() || !IsBlockList(input);
  }

  std::optional<Request> ForwardPass(const Request& request) const override {
    if (!request.attention().backward()) return std::nullopt;
    std::set<std::string> gradients = {"grad_query", "grad_key", "grad_value", "grad_out",
                                       "grad_lse"};
    for (const std::string& name : request.attention().captured_gradients()) {
      gradients.insert("grad_" + name);
    }
    gradients.insert("grad_" + request.attention().sinks());
    Request forward = request;
    forward.clear_configuration();
    forward.mutable_attention()->set_backward(false);
    forward.mutable_attention()->set_return_lse(true);
    forward.mutable_attention()->clear_captured_gradients();
    forward.clear_tensors();
    for (const v1::Tensor& tensor : request.tensors()) {
      if (!gradients.contains(tensor.name())) *forward.add_tensors() = tensor;
    }
    return forward;
  }

  std::vector<std::string> SavedResults() const override { return {"out", "lse"}; }

  void ListSavedResult(const v1::Tensor& result, Request& request) const override {
    if (!FindTensor(request, result.name())) *request.add_tensors() = result;
    const std::string name = "grad_" + result.name();
    if (FindTensor(request, name) || IsUnused(request, name)) return;
    v1::Tensor& gradient = *request.add_tensors() = result;
    gradient.set_name(name);
    gradient.clear_strides();
  }

  std::string RoleOf(const v1::Tensor& tensor, int dim) const override {
    std::string_view name = tensor.name();
    if (name.starts_with("grad_")) name.remove_prefix(5);
    const bool of_keys = name == "key" || name == "value";
    if (!of_keys && name != "query" && name != "out" && name != "lse" && name != "max_scores") {
      return fmt::format("{} {}", name, dim);
    }
    return dim == 2 && of_keys ? "keys" : std::to_string(dim);
  }

  bool IsUnused(const Request& request, const std::string& name) const override {
    const v1::Attention& attention = request.attention();
    if (IsBlockList(name)) return !attention.has_block_mask();
    if (name == "dropout_seed") return attention.dropout() == 0;
    if (name == "lse") return !attention.return_lse() && !attention.backward();
    if (name == "max_scores") return !attention.return_max_scores();
    if (name == "grad_lse") return !attention.return_lse() || !attention.backward();
    const std::string of = name.starts_with("grad_") ? name.substr(5) : "";
    if (of == "query" || of == "key" || of == "value" || of == "out" ||
        (!of.empty() && of == attention.sinks()))
      return !attention.backward();
    return !of.empty() && FindTensor(request, of) &&
           std::ranges::count(attention.captured_gradients(), of) == 0;
  }

  // Only the matrix products count.
  std::optional<Work> CountWork(const Request& request) const override {
    const v1::Tensor* query = FindTensor(request, "query");
    const int64_t latent_columns = request.attention().value_columns();
    const v1::Tensor* value = FindTensor(request, latent_columns != 0 ? "key" : "value");
    if (request.attention().has_block_mask() || request.attention().has_sequences() ||
        !HasRank4(query) || !HasRank4(value)) {
      return std::nullopt;
    }
    // The backward pass has three products as wide as the keys, and two as wide as the values.
    const int64_t value_dim = latent_columns != 0 ? latent_columns : value->shape(3);
    const int64_t width = request.attention().backward() ? 3 * query->shape(3) + 2 * value_dim
                                                         : query->shape(3) + value_dim;
    const auto rows = static_cast<double>(query->shape(0) * query->shape(1) * query->shape(2));
    return Work{.operations = 2 * rows * static_cast<double>(value->shape(2) * width),
                .masked = true};
  }

  absl::StatusOr<MaskProblem> ReadMask(const Request& request) const override {
    const v1::Tensor* query = FindTensor(request, "query");
    const v1::Tensor* key = FindTensor(request, "key");
    if (!HasRank4(query) || !HasRank4(key)) {
      return InvalidArgument(
          "attention needs tensors `query` and `key`, each [batch, heads, length, head dim]");
    }
    if (request.attention().has_sequences()) {
      return InvalidArgument(
          "with `sequences`, the mask depends on the lengths at each launch; remove that field, "
          "and "
          "give `query` and `key` one sequence's lengths");
    }
    const auto& block_size = request.attention().block_mask().block_size();
    return MaskProblem{{"attention.mask_mod", request.attention().mask_mod()},
                       {query->shape(0), query->shape(1), query->shape(2), key->shape(2)},
                       {block_size.begin(), block_size.end()}};
  }

 private:
  static bool HasRank4(const v1::Tensor* tensor) { return tensor && tensor->shape_size() == 4; }
};

class BlockMaskTools : public KindTools {
 public:
  std::vector<Edit> ShapeEdits(const Request& request) const override {
    std::vector<Edit> edits(request.build_block_mask().shape_size());
    for (int dim = 0; dim < std::ssize(edits); ++dim) {
      edits[dim] = [dim](Request& edited) {
        v1::BuildBlockMask& builder = *edited.mutable_build_block_mask();
        builder.set_shape(dim, builder.shape(dim) - builder.shape(dim) / 2);
      };
    }
    return edits;
  }

  absl::StatusOr<MaskProblem> ReadMask(const Request& request) const override {
    const v1::BuildBlockMask& builder = request.build_block_mask();
    if (builder.shape_size() != 4) {
      return InvalidArgument("build_block_mask.shape must be [batch, heads, queries, keys]");
    }
    return MaskProblem{{"build_block_mask.mask_mod", builder.mask_mod()},
                       {builder.shape(0), builder.shape(1), builder.shape(2), builder.shape(3)},
                       {builder.block_size().begin(), builder.block_size().end()}};
  }
};

}  // namespace

const KindTools& ForAttention() {
  static const AttentionTools tools;
  return tools;
}

const KindTools& ForBlockMasks() {
  static const BlockMaskTools tools;
  return tools;
}

}  // namespace kcd::tools
