#include "kernels/ir/cpp_renderer.h"

#include <fmt/format.h>

#include <utility>

#include "kernels/expr/emitter.h"
#include "kernels/ir/intrinsics.h"

namespace kcd::ir {
namespace {

using expr::CType;

// Buffer i is m<i>, and node i is x<i> if it is a variable and else v<i>.
class Renderer {
 public:
  Renderer(const Kernel& kernel, PlanBuilder& plan)
      : kernel_(kernel),
        graph_(kernel.graph),
        on_host_(plan.target().IsHost()),
        result_{ParameterStruct(plan, "Params")} {}

  CppKernel Run() && {
    const auto approximate = [this](NodeId id) { return kernel_.approximate.contains(id); };
    scopes_.emplace_back(graph_, expr::EmitOptions{.captures = "params",
                                                   .approximate = approximate,
                                                   .outline = kernel_.outline,
                                                   .in_pieces = kernel_.in_pieces,
                                                   .coherent_loads = true});
    DeclareMemory();
    Print(kernel_.body);
    kernel_.captures.AddMembers(graph_, used_, result_.params);
    result_.includes.merge(expr::IncludeLines(graph_));
    return std::move(result_);
  }

  void operator()(const Let& let) { Compute(let.nodes); }

  void operator()(const Declare& declare) {
    const Buffer& buffer = kernel_.buffers[declare.buffer];
    if (buffer.space == Space::kPacked) {
      Line("uint32 m{}[{}] = {{}};", declare.buffer, buffer.count * SizeOf(buffer.dtype) / 4);
    } else {
      Line("{}{} m{}[{}]{};", on_host_ && buffer.count > 1 ? "alignas(64) " : "",
           CType(buffer.dtype), declare.buffer, buffer.count, buffer.zeroed ? " = {}" : "");
    }
  }

  void operator()(const Read& read) {
    const Buffer& buffer = BufferOf(read.from);
    Define(read.result, buffer.space == Space::kPacked
                            ? fmt::format("Unpacked<{}>(m{}, {})", CType(buffer.dtype),
                                          read.from.buffer, Name(read.from.index))
                            : Element(read.from));
  }

  void operator()(const Write& write) {
    const std::string value = Name(write.value);
    // GCC vectorises no loop that assigns a struct.
    if (on_host_ && expr::IsStorageOnly(BufferOf(write.to).dtype))
      return Line("({}).bits = ({}).bits;", Element(write.to), value);
    Line("{} = {};", Element(write.to), value);
  }

  void operator()(const Move& move) {
    Include(move.kind == Move::Kind::kAdd ? "device/atomic" : "device/access");
    const int words = move.count * SizeOf(BufferOf(move.to).dtype) / 4;
    const std::string to = Address(move.to);
    const std::string from = Address(move.from);
    if (move.kind == Move::Kind::kLastUse) {
      Line("LoadWordsForLastUse<{}>({}, {});", words, to, from);
    } else if (BufferOf(move.to).space == Space::kPacked) {
      Line("LoadWords<{}>({}, {});", words, to, from);
    } else if (BufferOf(move.from).space == Space::kPacked) {
      Line("StoreWords<{}>({}, {});", words, to, from);
    } else {
      Line("{}Run<{}>({}, {});", move.kind == Move::Kind::kAdd ? "Add" : "Store", move.count, to,
           from);
    }
  }

  void operator()(const Map& map) {
    Include("host/bulk");
    Line("host::bulk::{}({});", expr::Info(map.op).device_name,
         Arguments(map.operands, {&map.count, 1}));
  }

  void operator()(const Call& call) {
    const auto [form, header] = SpellingOf(call.intrinsic);
    if (!header.empty()) Include(header);
    const std::string text = fmt::format(fmt::runtime(form), Arguments(call.places, call.args));
    if (call.result < 0) {
      Line("{};", text);
    } else {
      Define(call.result, text);
    }
  }

  void operator()(const Loop& loop) {
    const std::array bounds = {Name(loop.start), Name(loop.end), Name(loop.step)};
    result_.body += Pragma(loop.kind);
    Line("for ({0} x{1} = {2}; x{1} < {3}; x{1} += {4}) {{", CType(graph_[loop.counter].dtype),
         loop.counter, bounds[0], bounds[1], bounds[2]);
    scopes_.back().Bind(loop.counter, fmt::format("x{}", loop.counter));
    Nested(loop.body);
    Line("}}");
  }

  void operator()(const If& branch) {
    Line("if ({}) {{", Name(branch.condition));
    Nested(branch.then);
    if (!branch.otherwise.empty()) {
      Line("}} else {{");
      Nested(branch.otherwise);
    }
    Line("}}");
  }

 private:
  void DeclareMemory() {
    if (!kernel_.shared_bytes.Is(0)) Include("device/shared_memory");
    for (size_t i = 0; i < kernel_.buffers.size(); ++i) {
      const Buffer& buffer = kernel_.buffers[i];
      const std::string_view type = CType(buffer.dtype);
      if (buffer.space == Space::kShared) {
        Line("{0}* const m{1} = reinterpret_cast<{0}*>(kcd_shared + {2});", type, i, buffer.offset);
      } else if (buffer.space == Space::kGlobal) {
        result_.params.Pointer(fmt::format("{}*", type), fmt::format("m{}", i), buffer.address);
      }
    }
  }

  std::string_view Pragma(Loop::Kind kind) const {
    if (on_host_) {
      return kind == Loop::Kind::kOverlapped ? "KCD_VECTORISE\n"
             : kind == Loop::Kind::kUnrolled ? "#pragma GCC unroll 64\n"
                                             : "";
    }
    return kind == Loop::Kind::kOverlapped ? "#pragma unroll 4\n"
           : kind == Loop::Kind::kUnrolled ? "#pragma unroll\n"
                                           : "#pragma unroll 1\n";
  }

  void Print(const Block& block) {
    for (const Statement& statement : block) {
      std::visit(*this, static_cast<const Statement::variant&>(statement));
    }
  }

  void Nested(const Block& block) {
    scopes_.push_back(scopes_.back());
    Print(block);
    scopes_.pop_back();
  }

  std::string Indent() const { return std::string(2 * scopes_.size(), ' '); }

  template <class... Args>
  void Line(fmt::format_string<Args...> format, Args&&... args) {
    result_.body += Indent() + fmt::format(format, std::forward<Args>(args)...) + '\n';
  }

  void Include(std::string_view header) { result_.includes.insert(IncludeLine(header)); }

  void Compute(std::span<const NodeId> nodes) {
    used_.insert(used_.end(), nodes.begin(), nodes.end());
    result_.body += scopes_.back().Emit(nodes, Indent());
  }

  // Computes the node first, if it has no name yet.
  std::string Name(NodeId node) {
    Compute({&node, 1});
    return scopes_.back().Ref(node);
  }

  void Define(NodeId variable, std::string_view value) {
    Line("const {} x{} = {};", CType(graph_[variable].dtype), variable, value);
    scopes_.back().Bind(variable, fmt::format("x{}", variable));
  }

  const Buffer& BufferOf(const Place& place) const { return kernel_.buffers[place.buffer]; }

  std::string Start(const Place& place) const {
    return fmt::format("{}m{}", BufferOf(place).space == Space::kGlobal ? "params." : "",
                       place.buffer);
  }

  std::string Address(const Place& place) {
    const Buffer& buffer = BufferOf(place);
    std::string address = Start(place);
    for (const NodeId term : {place.index, place.displacement}) {
      if (graph_.IsZero(term)) continue;
      address += " + " + Name(term);
      if (buffer.space == Space::kPacked) address += fmt::format(" * {} / 4", SizeOf(buffer.dtype));
    }
    return address;
  }

  std::string Element(const Place& place) {
    return graph_.IsZero(place.displacement)
               ? fmt::format("{}[{}]", Start(place), Name(place.index))
               : fmt::format("*({})", Address(place));
  }

  std::string Arguments(std::span<const Place> places, std::span<const NodeId> nodes) {
    std::vector<std::string> args;
    for (const Place& place : places) args.push_back(Address(place));
    for (const NodeId node : nodes) args.push_back(Name(node));
    return fmt::to_string(fmt::join(args, ", "));
  }

  const Kernel& kernel_;
  const expr::Graph& graph_;
  bool on_host_;
  CppKernel result_;
  // The open blocks, outermost first.
  std::vector<expr::Emitter> scopes_;
  // Every node that a statement names.
  std::vector<NodeId> used_;
};

}  // namespace

std::vector<std::string> GpuOptions() {
  // The math library's functions can end in a product. The compiler would fuse that into a sum for
  // one use of a value and not for another, and the two would then differ. Warning 177 is of a
  // value that nothing uses, and 550 of a buffer that nothing reads.
  return {"--fmad=false", "--diag-suppress=177,550"};
}

CppKernel RenderCpp(const Kernel& kernel, PlanBuilder& plan) {
  return Renderer(kernel, plan).Run();
}

}  // namespace kcd::ir
