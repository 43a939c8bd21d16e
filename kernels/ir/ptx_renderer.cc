#include "kernels/ir/ptx_renderer.h"

#include <stdexcept>

#include "kernels/expr/emitter.h"
#include "kernels/ir/intrinsics.h"

namespace kcd::ir {
namespace {

using expr::Op;

constexpr DType kWord = DType::kInt32;
// The trips of a Loop::Kind::kOverlapped that are in flight.
constexpr int kOverlappedTrips = 4;

std::string Vector(std::span<const Operand> words) {
  return fmt::format("{{{}}}", fmt::join(words, ", "));
}

std::string VectorType(size_t words) { return words == 1 ? "b32" : fmt::format("v{}.b32", words); }

// Private and packed buffers are registers, and unrolled loops are unrolled here.
class Renderer {
 public:
  Renderer(const Kernel& kernel, const Target& target, PtxParameters parameters, Operand block,
           PtxWriter& out)
      : kernel_(kernel),
        target_(target),
        block_(std::move(block)),
        out_(out),
        scalars_(kernel, std::move(parameters), out),
        registers_(kernel.buffers.size()) {}

  void Print(const Block& block) {
    scalars_.Scope([&] {
      for (const Statement& statement : block) {
        std::visit(*this, static_cast<const Statement::variant&>(statement));
      }
    });
  }

  void operator()(const Let& let) {
    for (const NodeId node : let.nodes) scalars_.Of(node);
  }

  // Even a buffer that need not be is zeroed, or ptxas would keep it alive around any outer loop.
  void operator()(const Declare& declare) {
    const Buffer& buffer = kernel_.buffers[declare.buffer];
    const bool packed = buffer.space == Space::kPacked;
    const DType dtype = packed ? kWord : buffer.dtype;
    std::vector<Operand>& registers = registers_[declare.buffer];
    registers.resize(packed ? buffer.count * SizeOf(buffer.dtype) / 4 : buffer.count);
    for (Operand& each : registers) {
      each = out_.NewRegister(dtype);
      out_.Assign(each, expr::IsStorageOnly(dtype) ? Operand{"0", dtype}
                        : IsFloat(dtype)           ? PtxWriter::Float(0, dtype)
                                                   : PtxWriter::Int(0, dtype));
    }
  }

  void operator()(const Read& read) {
    const Buffer& buffer = BufferOf(read.from);
    scalars_.Bind(read.result,
                  buffer.space == Space::kPacked ? Unpack(read.from)
                  : buffer.space == Space::kPrivate
                      ? Values(read.from, 1)[0]
                      : scalars_.Load(SpaceOf(read.from), Address(read.from).Text(), buffer.dtype,
                                      /*is_pure=*/false));
  }

  void operator()(const Write& write) {
    const Operand value = scalars_.Of(write.value);
    if (BufferOf(write.to).space == Space::kPrivate) {
      out_.Assign(Registers(write.to, 1)[0], value);
    } else {
      scalars_.Store(SpaceOf(write.to), Address(write.to).Text(), value);
    }
  }

  void operator()(const Move& move) {
    if (move.kind == Move::Kind::kAdd) return AddRun(move);
    if (BufferOf(move.to).space == Space::kPacked) {
      const std::span<const Operand> words = Registers(move.to, move.count);
      for (const Operand& word : words) out_.NoteChange(word);
      const bool is_last_use = move.kind == Move::Kind::kLastUse && words.size() == 4;
      return out_.Line("ld.{}{}.{} {}, {}", SpaceOf(move.from), is_last_use ? ".cs" : "",
                       VectorType(words.size()), Vector(words), Address(move.from).Text());
    }
    std::vector<Operand> words = Values(move.from, move.count);
    if (BufferOf(move.from).space != Space::kPacked) words = Pack(words, BufferOf(move.to).dtype);
    for (Operand& word : words) word = InRegister(word);
    out_.Line("st.{}.{} {}, {}", SpaceOf(move.to), VectorType(words.size()),
              Address(move.to).Text(), Vector(words));
  }

  void operator()(const Map&) { throw std::logic_error("only the host maps buffers"); }

  void operator()(const Call& call) {
    switch (call.intrinsic) {
      case Intrinsic::kThread:
        return scalars_.Bind(call.result, out_.Pure(kWord, "mov.u32", "%tid.x"));
      case Intrinsic::kPart:
        return scalars_.Bind(call.result, out_.Pure(kWord, "mov.u32", "%ctaid.y"));
      case Intrinsic::kBlock:
        return scalars_.Bind(call.result, block_);
      case Intrinsic::kBarrier:
        return out_.Line("bar.sync 0");
      case Intrinsic::kOverlapLaunches:
        if (target_.sm < kFirstToOverlapLaunches) return;
        out_.Line("griddepcontrol.wait");
        return out_.Line("griddepcontrol.launch_dependents");
      case Intrinsic::kConceal:  // It is meant for the C++ compiler.
        return;
      default:
        return AsRoutine(call);
    }
  }

  void operator()(const Loop& loop) {
    const Operand start = scalars_.Of(loop.start);
    const Operand end = scalars_.Of(loop.end);
    const Operand step = scalars_.Of(loop.step);
    const auto trip = [&](const Operand& counter) {
      scalars_.Scope([&] {
        scalars_.Bind(loop.counter, counter);
        Print(loop.body);
      });
    };
    if (loop.kind == Loop::Kind::kUnrolled) {
      for (int64_t i = start.constant.value(); i < end.constant.value();
           i += step.constant.value()) {
        trip(PtxWriter::Int(i, end.dtype));
      }
      return;
    }
    const Operand counter = out_.NewRegister(end.dtype);
    out_.Assign(counter, start);
    if (loop.kind == Loop::Kind::kOverlapped) {
      const auto steps = [&](int count) {
        return scalars_.Apply(Op::kMul, step, PtxWriter::Int(count, step.dtype));
      };
      const Operand last = scalars_.Apply(Op::kSub, end, steps(kOverlappedTrips - 1));
      out_.Loop(counter, last, steps(kOverlappedTrips), [&] {
        for (int i = 0; i < kOverlappedTrips; ++i)
          trip(scalars_.Apply(Op::kAdd, counter, steps(i)));
      });
    }
    out_.Loop(counter, end, step, [&] { trip(counter); });
  }

  void operator()(const If& branch) {
    PtxWriter::Block otherwise;
    if (!branch.otherwise.empty()) otherwise = [&] { Print(branch.otherwise); };
    out_.If(scalars_.Of(branch.condition), [&] { Print(branch.then); }, otherwise);
  }

 private:
  const Buffer& BufferOf(const Place& place) const { return kernel_.buffers[place.buffer]; }

  std::string_view SpaceOf(const Place& place) const {
    return BufferOf(place).space == Space::kShared ? "shared" : "global";
  }

  std::vector<Operand> Values(const Place& place, int count) {
    std::vector<Operand> values;
    for (const Operand& each : Registers(place, count)) values.push_back(out_.Read(each));
    return values;
  }

  // Of a private or packed buffer.
  int64_t Element(const Place& place) {
    return scalars_.Of(place.index).constant.value() +
           scalars_.Of(place.displacement).constant.value();
  }

  // Those that hold `count` elements of a private or packed buffer.
  std::span<const Operand> Registers(const Place& place, int count) {
    int64_t first = Element(place);
    if (const Buffer& buffer = BufferOf(place); buffer.space == Space::kPacked) {
      first = first * SizeOf(buffer.dtype) / 4;
      count = std::max(count * SizeOf(buffer.dtype) / 4, 1);
    }
    const std::vector<Operand>& all = registers_[place.buffer];
    if (first < 0 || first + count > std::ssize(all)) throw std::logic_error("no such register");
    return std::span(all).subspan(first, count);
  }

  PtxAddress Address(const Place& place) {
    const Buffer& buffer = BufferOf(place);
    PtxAddress address =
        buffer.space == Space::kShared
            ? PtxAddress{out_.Pure(kWord, "mov.u32", "kcd_shared"), buffer.offset}
            : PtxAddress{scalars_.Member(fmt::format("m{}", place.buffer), DType::kInt64)};
    for (const NodeId term : {place.index, place.displacement}) {
      address = scalars_.Advance(address, scalars_.Of(term), buffer.dtype);
    }
    return address;
  }

  Operand Unpack(const Place& place) {
    const DType dtype = BufferOf(place).dtype;
    const int bits = 8 * SizeOf(dtype);
    const std::vector<Operand> words = Values(place, 1);
    const int64_t shift = Element(place) * bits % 32;
    if (bits == 64) {
      return out_.Pure(dtype, "mov.b64",
                       Vector(std::array{InRegister(words[0]), InRegister(words[1])}));
    }
    const Operand word = InRegister(words[0]);
    if (bits == 32 || (IsFloat(dtype) && shift == 0)) return {word.text, dtype};
    if (IsFloat(dtype)) {
      const Operand element = out_.Pure(dtype, "shr.u32", fmt::format("{}, {}", word, shift));
      if (dtype == DType::kBFloat16) scalars_.NoteHighHalf(element, word);
      return element;
    }
    const bool is_signed = dtype == DType::kInt8 || dtype == DType::kInt16;
    return scalars_.FromBits(out_.Pure(kWord, is_signed ? "bfe.s32" : "bfe.u32",
                                       fmt::format("{}, {}, {}", word, shift, bits)),
                             dtype);
  }

  Operand InRegister(const Operand& value) {
    if (value.text.starts_with('%')) return value;
    return out_.Pure(value.dtype, fmt::format("mov.{}", RegisterType(value.dtype)), value.text);
  }

  // The words that hold `elements` as memory of `dtype` does.
  std::vector<Operand> Pack(std::span<const Operand> elements, DType dtype) {
    std::vector<Operand> pieces;
    int bytes = SizeOf(dtype);
    if (expr::IsStorageOnly(dtype)) {
      for (size_t i = 0; i < elements.size(); i += 2) {
        pieces.push_back(scalars_.NarrowPair(dtype, elements[i], elements[i + 1]));
      }
      bytes *= 2;
    } else {
      for (const Operand& element : elements)
        pieces.push_back(InRegister(scalars_.ToBits(element)));
    }
    // Each round joins neighbours' low bytes.
    for (; bytes < 4; bytes *= 2) {
      std::vector<Operand> joined;
      for (size_t i = 0; i < pieces.size(); i += 2) {
        joined.push_back(out_.Pure(
            kWord, "prmt.b32",
            fmt::format("{}, {}, {}", pieces[i], pieces[i + 1], bytes == 1 ? "0x40" : "0x5410")));
      }
      pieces = std::move(joined);
    }
    if (bytes == 4) return pieces;
    std::vector<Operand> words;
    for (const Operand& piece : pieces) {
      words.insert(words.end(), {out_.NewRegister(kWord), out_.NewRegister(kWord)});
      out_.Line("mov.b64 {}, {}", Vector(std::span(words).last(2)), piece);
    }
    return words;
  }

  RoutineArgument Pointer(const Place& place) {
    const auto [base, offset] = Address(place);
    return {scalars_.Apply(Op::kAdd, base, PtxWriter::Int(offset, base.dtype)),
            BufferOf(place).dtype};
  }

  void AddRun(const Move& move) {
    std::vector args = {Pointer(move.to)};
    std::vector<std::string> names;
    for (const Operand& element : Values(move.from, move.count)) {
      names.push_back(fmt::format("a{}", args.size()));
      args.push_back({element});
    }
    out_.Inline(
        {fmt::format("const {} values[] = {{{}}}; AddRun<{}>(a0, values)",
                     expr::CType(BufferOf(move.from).dtype), fmt::join(names, ", "), move.count),
         {IncludeLine("device/atomic")}},
        std::nullopt, args);
  }

  void AsRoutine(const Call& call) {
    std::vector<RoutineArgument> args;
    args.reserve(call.places.size());
    for (const Place& place : call.places) args.push_back(Pointer(place));
    for (const NodeId node : call.args) args.push_back({scalars_.Of(node)});
    std::vector<std::string> names;
    names.reserve(args.size());
    for (size_t i = 0; i < args.size(); ++i) names.push_back(fmt::format("a{}", i));
    const auto [form, header] = SpellingOf(call.intrinsic);
    Routine routine = {
        .expression = fmt::format(fmt::runtime(form), fmt::to_string(fmt::join(names, ", "))),
        .is_pure =
            call.intrinsic != Intrinsic::kShuffle && call.intrinsic != Intrinsic::kShuffleXor};
    if (!header.empty()) routine.includes = {IncludeLine(header)};
    if (call.result < 0) {
      out_.Inline(routine, std::nullopt, args);
    } else {
      scalars_.Bind(call.result, out_.Inline(routine, kernel_.graph[call.result].dtype, args));
    }
  }

  const Kernel& kernel_;
  const Target& target_;
  Operand block_;
  PtxWriter& out_;
  PtxScalars scalars_;
  // By buffer.
  std::vector<std::vector<Operand>> registers_;
};

}  // namespace

bool SuitsPtx(const Kernel& kernel) {
  std::set<NodeId> angles;
  for (NodeId id = 0; id < kernel.graph.size(); ++id) {
    const expr::Node& node = kernel.graph[id];
    if (node.op != Op::kSin && node.op != Op::kCos) continue;
    if (!angles.insert(node.arg[0]).second) return false;
  }
  return !kernel.outline && !kernel.in_pieces && !kernel.transposes;
}

void RenderPtx(const Kernel& kernel, const Target& target, PtxParameters parameters,
               const Operand& block, PtxWriter& out) {
  Renderer(kernel, target, std::move(parameters), block, out).Print(kernel.body);
}

}  // namespace kcd::ir
