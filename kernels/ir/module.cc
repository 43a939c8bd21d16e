#include "kernels/ir/module.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <limits>
#include <set>

#include "kernels/ir/cpp_renderer.h"
#include "kernels/ir/intrinsics.h"
#include "kernels/ir/ptx_renderer.h"

namespace kcd::ir {
namespace {

// Past this many bytes of parameters, a launch takes longer.
constexpr uint32_t kMostParameterBytes = 4000;
// One worker compiles all of a launch's code, so more than this is better spread over several.
constexpr size_t kMostSourceBytes = 48 << 10;

constexpr std::string_view kModule = R"({}
namespace kcd {{
{}
}}  // namespace kcd
)";

constexpr std::string_view kEntry = R"(
{declarations}
extern "C" __global__ void __launch_bounds__({bounds}) {symbol}(const __grid_constant__ Params params) {{
  const int32 block = blockIdx.x;
{body}}}
)";

constexpr std::string_view kMember = R"(namespace code{0} {{
{1}
KCD_INLINE void Run(const Params& params, int32 block) {{
{2}}}
}}  // namespace code{0}

)";

// The parameter is copied, so that the compiler knows that no store changes it.
constexpr std::string_view kHostEntry = R"(
{}
extern "C" [[gnu::visibility("default")]] void kcd_host(const void* const* parameters, int64 block) {{
  const Params params = *static_cast<const Params*>(parameters[0]);
  const int64* const arguments = static_cast<const int64*>(parameters[1]);
{}}}
)";

std::string Source(const std::set<std::string>& includes, std::string_view code) {
  return fmt::format(kModule, fmt::join(includes, ""), code);
}

uint32_t AddGpuModule(const std::string& name, const std::string& source, PlanBuilder& plan) {
  return plan.AddModule(name, source, {}, GpuOptions());
}

std::string Entry(const Kernel& kernel, std::string_view symbol, std::string_view declarations,
                  std::string_view body) {
  std::string bounds = std::to_string(kernel.threads);
  if (kernel.resident_blocks > 0) bounds += fmt::format(", {}", kernel.resident_blocks);
  return fmt::format(kEntry, fmt::arg("declarations", declarations), fmt::arg("bounds", bounds),
                     fmt::arg("symbol", symbol), fmt::arg("body", body));
}

// A module's kernels as PTX.
class PtxModule {
 public:
  // `write` is given the writer of the kernel's body, and the index of its block.
  void Add(const Kernel& like, const std::string& symbol, const ParameterStruct& params,
           const std::function<void(PtxWriter&, const Operand&)>& write) {
    PtxWriter out(symbol, routines_);
    write(out, out.Pure(DType::kInt32, "mov.u32", "%ctaid.x"));
    std::string directives = fmt::format(".maxntid {}, 1, 1", like.threads);
    if (like.resident_blocks > 0)
      directives += fmt::format("\n.minnctapersm {}", like.resident_blocks);
    text_ += out.Finish(params.Size(), directives);
  }

  void Add(const Kernel& kernel, const std::string& symbol, const ParameterStruct& params,
           const Target& target) {
    Add(kernel, symbol, params, [&](PtxWriter& out, const Operand& block) {
      RenderPtx(kernel, target, {params, out.Parameter()}, block, out);
    });
  }

  v1::Assembly Finish() const {
    v1::Assembly assembly;
    const bool shares = text_.find("kcd_shared") != std::string::npos;
    assembly.set_ptx(fmt::format("{}{}", shares ? kSharedDeclaration : "", text_));
    for (const auto& [name, source] : routines_) {
      v1::SourceFile& part = *assembly.add_parts();
      part.set_name(name + ".cu");
      part.set_text(source);
    }
    return assembly;
  }

 private:
  Routines routines_;
  std::string text_;
};

// The kernel must wait for the one before it (Intrinsic::kOverlapLaunches).
void Launch(LaunchSpec launch, PlanBuilder& plan) {
  launch.may_start_early = plan.target().sm >= kFirstToOverlapLaunches && plan.LastStepIsLaunch();
  plan.Launch(launch);
}

// The kernels of one launch.
class Batch {
 public:
  // False if there is no room for it.
  bool Add(const Kernel& kernel, const CppKernel& cpp) {
    const auto same = std::ranges::find_if(codes_, [&](const Code& code) {
      return code.cpp->body == cpp.body &&
             code.cpp->params.Declaration() == cpp.params.Declaration();
    });
    const size_t source_bytes = source_bytes_ + (same == codes_.end() ? cpp.body.size() : 0);
    // Each also has a start, and may need padding.
    const uint32_t parameter_bytes = parameter_bytes_ + cpp.params.Size() + 8;
    if (!codes_.empty() &&
        (source_bytes > std::max(kMostSourceBytes, source_bytes_) ||
         parameter_bytes > kMostParameterBytes ||
         static_cast<bool>(blocks_ + kernel.blocks > std::numeric_limits<int32_t>::max()))) {
      return false;
    }
    Code& code = same == codes_.end() ? codes_.emplace_back(&cpp) : *same;
    code.kernels.push_back(&kernel);
    code.params.push_back(&cpp.params);
    source_bytes_ = source_bytes;
    parameter_bytes_ = parameter_bytes;
    blocks_ = blocks_ + kernel.blocks;
    shared_bytes_ = Max(shared_bytes_, kernel.shared_bytes);
    return true;
  }

  void Launch(const std::string& name, PlanBuilder& plan) const {
    const Kernel& first = *codes_[0].kernels[0];
    const bool alone = codes_.size() == 1 && codes_[0].kernels.size() == 1;
    const CppKernel whole = alone ? *codes_[0].cpp : Dispatcher(plan);
    const std::string symbol = "kcd_" + name;
    const std::string code =
        Entry(first, symbol, (alone ? "" : Members()) + whole.params.Declaration(), whole.body);
    const uint32_t module = AddGpuModule(name, Source(whole.includes, code), plan);
    if (std::ranges::all_of(codes_, [](const Code& each) { return SuitsPtx(*each.kernels[0]); })) {
      PtxModule ptx;
      if (alone) {
        ptx.Add(first, symbol, whole.params, plan.target());
      } else {
        ptx.Add(first, symbol, whole.params, [&](PtxWriter& out, const Operand& block) {
          Dispatch(whole.params, plan.target(), block, out);
        });
      }
      plan.Assemble(module, ptx.Finish());
    }
    ir::Launch({.module = module,
                .symbol = symbol,
                .grid = {blocks_},
                .block = {first.threads},
                .shared_bytes = shared_bytes_,
                .parameters = {whole.params.Recipe()}},
               plan);
  }

 private:
  // The kernels that have one code.
  struct Code {
    explicit Code(const CppKernel* first) : cpp(first) {}
    const CppKernel* cpp;
    std::vector<const Kernel*> kernels;
    std::vector<const ParameterStruct*> params;
  };

  std::string Members() const {
    std::string members;
    for (size_t i = 0; i < codes_.size(); ++i) {
      members += fmt::format(kMember, i, codes_[i].cpp->params.Declaration(), codes_[i].cpp->body);
    }
    return members;
  }

  // Finds by bisection the last kernel that starts at or before the block, and runs it.
  CppKernel Dispatcher(PlanBuilder& plan) const {
    CppKernel whole{ParameterStruct(plan, "Params")};
    std::vector<SymInt> starts = {0};
    std::string calls;
    for (size_t i = 0; i < codes_.size(); ++i) {
      const Code& code = codes_[i];
      const size_t first = starts.size() - 1;
      for (const Kernel* kernel : code.kernels) starts.push_back(starts.back() + kernel->blocks);
      whole.params.Structs(fmt::format("code{}::Params", i), fmt::format("p{}", i), code.params);
      whole.includes.insert(code.cpp->includes.begin(), code.cpp->includes.end());
      // A constant index lets instructions take their operands straight from the parameter.
      const std::string index = code.kernels.size() == 1 ? "0" : fmt::format("n - {}", first);
      calls += fmt::format("  if (n < {0}) return code{1}::Run(params.p{1}[{2}], own);\n",
                           starts.size() - 1, i, index);
    }
    starts.resize(std::bit_ceil(starts.size() - 1), blocks_);
    whole.params.Array("int32", "starts", 4, starts);
    whole.body = "  int32 n = 0;\n";
    for (size_t half = starts.size() / 2; half > 0; half /= 2) {
      whole.body += fmt::format("  if (params.starts[n + {0}] <= block) n += {0};\n", half);
    }
    whole.body += "  const int32 own = block - params.starts[n];\n" + calls;
    return whole;
  }

  // The Dispatcher's body as PTX.
  void Dispatch(const ParameterStruct& params, const Target& target, const Operand& block,
                PtxWriter& out) const {
    constexpr DType kWord = DType::kInt32;
    const Operand base = out.Pure(DType::kInt64, "mov.b64", out.Parameter());
    const auto at = [&](const Operand& n, size_t bytes) {
      return out.Pure(DType::kInt64, "mad.wide.s32", fmt::format("{}, {}, {}", n, bytes, base));
    };
    const auto start = [&](const Operand& n, size_t further) {
      return out.Pure(kWord, "ld.param.b32",
                      fmt::format("[{}+{}]", at(n, 4), params.OffsetOf("starts") + 4 * further));
    };
    size_t count = 0;
    for (const Code& code : codes_) count += code.kernels.size();
    Operand n = PtxWriter::Int(0);
    for (size_t half = std::bit_ceil(count) / 2; half > 0; half /= 2) {
      const Operand is_later =
          out.Pure(DType::kBool, "setp.le.s32", fmt::format("{}, {}", start(n, half), block));
      const Operand later = out.Pure(kWord, "add.s32", fmt::format("{}, {}", n, half));
      n = out.Pure(kWord, "selp.b32", fmt::format("{}, {}, {}", later, n, is_later));
    }
    const Operand own = out.Pure(kWord, "sub.s32", fmt::format("{}, {}", block, start(n, 0)));
    size_t first = 0;
    for (size_t i = 0; i < codes_.size(); ++i) {
      const Code& code = codes_[i];
      const size_t end = first + code.kernels.size();
      out.If(out.Pure(DType::kBool, "setp.lt.s32", fmt::format("{}, {}", n, end)), [&] {
        PtxParameters members = {code.cpp->params, out.Parameter(),
                                 params.OffsetOf(fmt::format("p{}", i))};
        if (code.kernels.size() > 1) {
          const Operand index = out.Pure(kWord, "sub.s32", fmt::format("{}, {}", n, first));
          members.base = at(index, code.cpp->params.Size()).text;
        }
        RenderPtx(*code.kernels[0], target, std::move(members), own, out);
        out.Line("ret");
      });
      first = end;
    }
  }

  std::vector<Code> codes_;
  size_t source_bytes_ = 0;
  uint32_t parameter_bytes_ = 0;
  SymInt blocks_;
  SymInt shared_bytes_;
};

}  // namespace

void LaunchInTurn(const std::string& name, std::span<const Kernel> kernels, PlanBuilder& plan) {
  std::set<std::string> includes;
  std::string code;
  std::vector<LaunchSpec> launches;
  const bool as_ptx = std::ranges::all_of(kernels, SuitsPtx);
  PtxModule ptx;
  for (const Kernel& kernel : kernels) {
    CppKernel cpp = RenderCpp(kernel, plan);
    const std::string symbol = fmt::format("kcd_{}_{}", name, launches.size());
    includes.merge(cpp.includes);
    code += fmt::format("\nnamespace {0}_scope {{{1}}}\nusing {0}_scope::{0};\n", symbol,
                        Entry(kernel, symbol, cpp.params.Declaration(), cpp.body));
    if (as_ptx) ptx.Add(kernel, symbol, cpp.params, plan.target());
    launches.push_back({.symbol = symbol,
                        .grid = {kernel.blocks, kernel.parts},
                        .block = {kernel.threads},
                        .shared_bytes = kernel.shared_bytes,
                        .parameters = {cpp.params.Recipe()}});
    if (kernel.cluster > 1) launches.back().cluster = {1, kernel.cluster};
  }
  const uint32_t module = AddGpuModule(name, Source(includes, code), plan);
  if (as_ptx) plan.Assemble(module, ptx.Finish());
  for (LaunchSpec& launch : launches) {
    launch.module = module;
    Launch(std::move(launch), plan);
  }
}

int LaunchTogether(const std::string& name, std::span<const Kernel> kernels, PlanBuilder& plan) {
  std::deque<CppKernel> rendered;
  std::vector<Batch> batches;
  for (const Kernel& kernel : kernels) {
    const CppKernel& cpp = rendered.emplace_back(RenderCpp(kernel, plan));
    if (batches.empty() || !batches.back().Add(kernel, cpp))
      batches.emplace_back().Add(kernel, cpp);
  }
  for (const Batch& batch : batches) batch.Launch(name, plan);
  return static_cast<int>(batches.size());
}

void LaunchOnHost(const Kernel& kernel, std::span<const HostLaunch> launches,
                  std::span<const std::string> options, PlanBuilder& plan) {
  const CppKernel cpp = RenderCpp(kernel, plan);
  const std::string code = fmt::format(kHostEntry, cpp.params.Declaration(), cpp.body);
  const uint32_t module = plan.AddModule("host", Source(cpp.includes, code), {}, options);
  for (const HostLaunch& launch : launches) {
    ParameterStruct arguments(plan, "Arguments");
    arguments.Array("int64", "values", 8, launch.arguments);
    plan.Launch({.module = module,
                 .symbol = "kcd_host",
                 .grid = {launch.blocks},
                 .block = {1},
                 .parameters = {cpp.params.Recipe(), arguments.Recipe()}});
  }
}

}  // namespace kcd::ir
