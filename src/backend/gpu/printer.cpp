#include "backend/gpu/printer.h"

#include <algorithm>

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/nvidia/intrinsics.h"
#include "backend/gpu/packed_lanes.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// How consecutive lanes travel in one access. Elements under 32 bits share words, which is how registers hold them.
struct Packing {
  int lanes;
  int lanes_per_word;
  int bits;  ///< of a lane
  std::string word;

  Packing(DType dtype, int lane_count, int alignment) : bits(8 * byte_size(dtype)) {
    const int bytes = std::min({alignment, kWidestAccess, lane_count * byte_size(dtype)});
    lanes = std::max(1, bytes / byte_size(dtype));
    lanes_per_word = std::clamp(32 / bits, 1, lanes);
    word = lanes_per_word == 1 ? memory_type(dtype) : lanes_per_word * bits == 32 ? "unsigned" : "unsigned short";
  }
  int words() const { return lanes / lanes_per_word; }
};

/// By buffer: where it starts in dynamic shared memory. The last number is where they end.
std::vector<int64_t> shared_offsets(const Code& code) {
  /// Any buffer claims this much, but only a swizzled one needs more than the widest access does.
  constexpr int kUsualAlignment = 64;
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (const Code::Buffer& buffer : code.buffers) {
    offsets.push_back(round_up(end, buffer.alignment > kUsualAlignment ? buffer.alignment : kWidestAccess));
    if (buffer.space == Code::Buffer::Space::Shared) end = offsets.back() + buffer.elements * byte_size(buffer.dtype);
  }
  offsets.push_back(round_up(end, kWidestAccess));
  return offsets;
}

class FunctionPrinter {
 public:
  FunctionPrinter(const Launch& launch, Linkage linkage, Dialect& dialect)
      : launch_(launch),
        is_inline_(linkage == Linkage::Inline),
        code_(launch.code),
        dialect_(dialect),
        registers_(code_.instructions.size()),
        packed_(code_, registers_, dialect) {}

  std::string print() && {
    const std::string cluster = launch_.cluster > 1 ? text("__cluster_dims__(", launch_.cluster, ", 1, 1) ") : "";
    const std::string kernel = text("extern \"C\" __global__ void ", launch_.bounds(launch_.threads), cluster);
    open(text(is_inline_ ? "__device__ __forceinline__ void " : kernel, launch_.name, "(", join(parameters()), ")"));
    declare_buffers();
    if (launch_.awaits_first) emit(ins::AwaitLaunch{});
    for (reg_ = 0; reg_ < code_.instructions.size(); ++reg_) {
      std::visit([&](const auto& op) { emit(op); }, instruction().op);
    }
    close();
    return std::move(text_);
  }

 private:
  std::vector<std::string> parameters() const {
    std::vector<std::string> result;
    // The compiler may move a load through a restricted pointer anywhere, even before the wait for the last kernel.
    const bool may_restrict = !launch_.starts_early();
    for (const Code::Buffer& buffer : code_.buffers) {
      if (buffer.space != Code::Buffer::Space::Argument) break;
      result.push_back(text(buffer.written ? "" : "const ", memory_type(buffer.dtype),
                            buffer.shares_memory || !may_restrict ? "* b" : "* __restrict__ b", result.size()));
    }
    for (int id = 0; id < code_.size_count; ++id) result.push_back(text("long long s", id));
    if (is_inline_) result.insert(result.end(), {"unsigned block", "unsigned thread"});
    return result;
  }

  void declare_buffers() {
    const std::vector<int64_t> offsets = shared_offsets(code_);
    for (int id = 0; id < code_.buffers.size(); ++id) {
      const Code::Buffer& buffer = code_.buffers[id];
      if (buffer.space == Code::Buffer::Space::Argument) continue;
      if (buffer.space == Code::Buffer::Space::Shared && launch_.has_dynamic_shared) {
        const std::string type = memory_type(buffer.dtype);
        line(type, "* const b", id, " = (", type, "*)(", dialect_.dynamic_shared(), " + ", offsets[id],
             ");  // ends at ", offsets[id] + buffer.elements * byte_size(buffer.dtype));
        continue;
      }
      line("alignas(", std::min(buffer.alignment, kWidestAccess), ") ",
           buffer.space == Code::Buffer::Space::Shared ? "__shared__ " : "", memory_type(buffer.dtype), " b", id, "[",
           buffer.elements, "];");
    }
  }

  void emit(const ins::Constant& op) { result().assign(lanes(), literal(op.value, dtype())); }
  void emit(const ins::Splat& /*op*/) { result().assign(lanes(), operand(0)); }
  void emit(const ins::Ramp& /*op*/) {
    for (int lane = 0; lane < lanes(); ++lane) result().push_back(literal(int64_t{lane}, dtype()));
  }
  void emit(const ins::Shuffle& op) {
    Lanes both;
    for (const Reg reg : instruction().operands)
      both.insert(both.end(), registers_[reg].begin(), registers_[reg].end());
    for (const int lane : op.lanes) result().push_back(both[lane]);
  }

  void emit(const ins::Size& op) { define(text("s", op.id)); }
  void emit(const ins::Coordinate& op) {
    using Kind = ins::Coordinate::Kind;
    FUSILE_CHECK(op.kind == Kind::Block || op.kind == Kind::Thread);
    define(text(op.kind == Kind::Block ? "block" : "thread", is_inline_ ? "" : "Idx.x"));
  }

  void emit(const ins::Apply& op) {
    const DType from = type_of(instruction().operands.back()).dtype;
    if (op.op == ScalarOp::Bitcast && byte_size(from) != byte_size(dtype())) return regroup_halves();
    if (op.op == ScalarOp::Cast && is_half(dtype()) && lanes() > 1) return round_in_pairs(from);
    if (const Reg wide = rounded_and_widened(op); wide != kNoReg)
      return define(text("__uint_as_float(", dialect_.round_pair("0", registers_[wide][0], dtype(), from), ')'));
    packed_.follow(reg_);
    const bool widens = op.op == ScalarOp::Cast && dtype() == DType::Float32;
    for (int lane = 0; lane < lanes(); ++lane) {
      if (const auto quickly = widens ? packed_.widened(instruction().operands[0], lane) : std::nullopt) {
        define(*quickly);
        continue;
      }
      Lanes operands;
      for (int i = 0; i < instruction().operands.size(); ++i) operands.push_back(operand(i, lane));
      define(dialect_.apply(op.op, operands, from, dtype()));
    }
  }

  /// The float32 scalar that has gone through bfloat16, if any. Rounded into the high half of a word, it needs no
  /// shift.
  Reg rounded_and_widened(const ins::Apply& op) const {
    const Instruction& narrow = code_.instructions[instruction().operands[0]];
    const auto* rounding = std::get_if<ins::Apply>(&narrow.op);
    const bool widens = op.op == ScalarOp::Cast && dtype() == DType::Float32 && narrow.type == Type{DType::BFloat16};
    const bool matches = widens && rounding != nullptr && rounding->op == ScalarOp::Cast &&
                         type_of(narrow.operands[0]).dtype == DType::Float32;
    return matches ? narrow.operands[0] : kNoReg;
  }

  void regroup_halves() {
    for (int lane = 0; lane < lanes(); ++lane) {
      define(is_half(dtype()) ? text("(unsigned)", operand(0, lane / 2), " >> ", lane % 2 * 16)
                              : word_of(operand(0, 2 * lane), operand(0, 2 * lane + 1)));
    }
  }

  void round_in_pairs(DType from) {
    for (int lane = 0; lane < lanes(); lane += 2) {
      const std::string pair = text("w", reg_, "_", lane);
      const auto quickly = launch_.packs_lanes ? packed_.pair(instruction().operands[0], dtype(), lane) : std::nullopt;
      line("const unsigned ", pair, " = ",
           quickly ? *quickly : dialect_.round_pair(operand(0, lane), operand(0, lane + 1), from, dtype()), ";");
      define(pair);
      define(pair + " >> 16");
    }
  }

  void emit(const ins::IndexMath& op) {
    // Division is much cheaper without a sign.
    const bool divides = op.op == ScalarOp::Div || op.op == ScalarOp::Rem;
    const std::string cast = divides ? text("(unsigned ", register_type(dtype()), ")") : "";
    const char* symbol = op.op == ScalarOp::Add   ? " + "
                         : op.op == ScalarOp::Sub ? " - "
                         : op.op == ScalarOp::Mul ? " * "
                         : op.op == ScalarOp::Div ? " / "
                                                  : " % ";
    for (int lane = 0; lane < lanes(); ++lane) define(text(cast, operand(0, lane), symbol, operand(1, lane)));
  }

  void emit(const ins::Load& op) {
    const Lanes& offsets = registers_[instruction().operands[0]];
    const Lanes mask = mask_after(0);
    const Packing packing(dtype(), offsets.size() > 1 ? 1 : lanes(), op.alignment);
    for (int lane = 0; lane < lanes(); ++lane) define("0", /*is_mutable=*/true);
    const auto one = [&](int lane, const std::string& element) { return text(result()[lane], " = ", element, ";"); };
    const auto many = [&](int first, const std::string& pack, const std::string& address) {
      const std::string name = text("w", reg_, "_", first);
      const std::string words = text("*(const ", pack, "*)", address);
      // Unpacking under the mask would wait for the words, before the next load has started.
      line("const ", pack, " ", name, " = ", mask.size() == 1 ? text(mask[0], " ? ", words, " : ", pack, "{}") : words,
           ";");
      const bool has_words =
          launch_.packs_lanes && mask.size() <= 1 && is_integer(dtype()) && packing.lanes_per_word == 4;
      for (int word = 0; has_words && word < packing.words(); ++word)
        packed_.add_word(reg_, text(name, ".at[", word, ']'));
      for (int lane = 0; lane < packing.lanes; ++lane) {
        std::string bits = text(name, ".at[", lane / packing.lanes_per_word, "]");
        if (packing.lanes_per_word > 1) {
          bits = text("(", memory_type(dtype()), ")(", bits, " >> ", lane % packing.lanes_per_word * packing.bits, ")");
        }
        line(one(first + lane, bits));
      }
    };
    access(op.buffer, offsets, mask.size() == 1 && packing.lanes > 1 ? Lanes{} : mask, lanes(), packing, one, many);
  }

  void emit(const ins::Store& op) {
    const Type type = type_of(instruction().operands[0]);
    const Lanes& offsets = registers_[instruction().operands[1]];
    const Packing packing(type.dtype, offsets.size() > 1 || op.combine ? 1 : type.lanes, op.alignment);
    const auto one = [&](int lane, const std::string& element) {
      return op.combine ? dialect_.combine_atomically(*op.combine, element, operand(0, lane), type.dtype)
                        : text(element, " = ", operand(0, lane), ";");
    };
    const auto many = [&](int first, const std::string& pack, const std::string& address) {
      Lanes words;
      for (int lane = first; lane < first + packing.lanes; lane += packing.lanes_per_word) {
        words.push_back(text("(", packing.word, ")(", word_from(lane, packing), ")"));
      }
      line("*(", pack, "*)", address, " = {{", join(words), "}};");
    };
    access(op.buffer, offsets, mask_after(1), type.lanes, packing, one, many);
  }

  std::string word_from(int first, const Packing& packing) const {
    if (packing.lanes_per_word == 1) return operand(0, first);
    Lanes parts;
    for (int lane = 0; lane < packing.lanes_per_word; ++lane) {
      parts.push_back(
          text("(", operand(0, first + lane), " & ", (1 << packing.bits) - 1, "u) << ", lane * packing.bits));
    }
    return join(parts, " | ");
  }

  /// The mask that follows an access's offsets: none, one for all lanes, or one for each.
  Lanes mask_after(size_t offset_operand) const {
    const std::vector<Reg>& operands = instruction().operands;
    Lanes mask = operands.size() > offset_operand + 1 ? registers_[operands.back()] : Lanes{};
    if (!mask.empty() && std::ranges::count(mask, mask[0]) == mask.size()) mask.resize(1);
    return mask;
  }

  /// The paths of a load or store: `many` prints a wide access, used if no lane is excluded, and `one` spells a lane's.
  void access(int buffer, const Lanes& offsets, const Lanes& mask, int lane_count, const Packing& packing,
              const auto& one, const auto& many) {
    const auto element = [&](int lane) {
      return text("b", buffer, "[", offsets.size() > 1 || lane == 0 ? offsets[lane] : text(offsets[0], " + ", lane),
                  "]");
    };
    const auto each_lane = [&] {
      for (int lane = 0; lane < lane_count; ++lane) {
        line(mask.size() > 1 ? text("if (", mask[lane], ") ") : "", one(lane, element(lane)));
      }
    };

    if (packing.lanes == 1 && mask.size() != 1) return each_lane();
    if (!mask.empty()) open(text("if (", join(mask, " && "), ")"));
    if (packing.lanes == 1) each_lane();
    for (int first = 0; packing.lanes > 1 && first < lane_count; first += packing.lanes) {
      many(first, dialect_.pack_type(packing.word, packing.words()), "&" + element(first));
    }
    if (mask.size() > 1) {
      close();
      open("else");
      each_lane();
    }
    if (!mask.empty()) close();
  }

  void emit(const ins::AwaitLaunch& /*op*/) { line(dialect_.await_launch()); }
  static void emit(const auto& /*other*/) { FUSILE_FAIL("a CPU instruction in a GPU kernel"); }

  void emit(const ins::Mma& /*op*/) {
    const DType element = type_of(instruction().operands[0]).dtype;
    const int in_word = is_half(element) ? 2 : 1;
    for (int lane = 0; lane < lanes(); ++lane) define(operand(6 * in_word + lane), /*is_mutable=*/true);
    Lanes arguments = result();
    for (const int word : {0, 2, 1, 3, 4, 5})
      arguments.push_back(in_word == 2 ? word_of(operand(2 * word), operand(2 * word + 1)) : operand(word));
    line(dialect_.mma(element, arguments));
  }
  void emit(const ins::LoadMatrices& op) {
    const std::string words = text("w", reg_);
    line("unsigned ", words, "[4]; ", dialect_.load_matrices(words, address(op.buffer, operand(0)), op.transposes));
    for (int lane = 0; lane < lanes(); ++lane) define(text(words, '[', lane / 2, lane % 2 == 0 ? "]" : "] >> 16"));
  }
  void emit(const ins::GroupMma& op) {
    const std::vector<Reg>& operands = instruction().operands;
    const GroupOperands given{.sums = text("w", reg_),
                              .columns = 2 * lanes(),
                              .adds = operands.size() > 2,
                              .left = op.left ? address(op.left->buffer, operand(1)) : text("a", reg_),
                              .right = address(op.right.buffer, operand(0))};
    Lanes words;
    for (int first = 0; !op.left && first < op.steps / 2; first += 8) {
      for (const int lane : {first, first + 4, first + 2, first + 6})
        words.push_back(word_of(operand(1, lane), operand(1, lane + 1)));
    }
    if (!op.left) line("unsigned ", given.left, "[] = {", join(words), "};");
    line("float ", given.sums, '[', lanes(), ']', given.adds ? text(" = {", join(registers_[operands[2]]), '}') : "",
         ';');
    for (const std::string& statement : dialect_.group_mma(op, code_.buffers[op.right.buffer].dtype, given))
      line(statement);
    result() = {given.sums};
  }
  void emit(const ins::AwaitMma& op) {
    const Lanes& given = registers_[instruction().operands[0]];
    const std::string sums = given.size() == 1 ? given[0] : text("w", reg_);
    if (given.size() > 1) line("float ", sums, "[] = {", join(given), "};");
    line(dialect_.await_mma(sums, op.pending));
    for (int lane = 0; lane < lanes(); ++lane) define(text(sums, '[', lane, ']'));
  }
  void emit(const ins::StartCopy& op) {
    const Lanes mask = mask_after(1);
    line(dialect_.start_copy(address(op.to, operand(0)), address(op.from, operand(1)), mask.empty() ? "true" : mask[0],
                             op.is_reread));
  }
  void emit(const ins::AwaitCopies& op) { line(dialect_.await_copies(op.pending)); }
  void emit(const ins::MakeTensorMap& op) {
    Lanes arguments{address(op.maps, operand(0)), address(op.draft, "0"), address(op.tensor, operand(1))};
    std::ranges::copy(operands_from(2), std::back_inserter(arguments));
    line(dialect_.on_tensor_maps("make_tensor_map", arguments));
  }
  void emit(const ins::ExpectBoxes& op) {
    line(dialect_.on_tensor_maps("expect_boxes", Lanes{address(op.counters, operand(0)), text(op.count)}));
  }
  void emit(const ins::StartBoxCopy& op) {
    line(dialect_.start_box_copy(Lanes{address(op.to, operand(0)), address(op.maps, operand(1)),
                                       address(op.counters, operand(2)), text(op.bytes)},
                                 operands_from(3)));
  }
  void emit(const ins::AwaitBoxes& op) {
    line(dialect_.on_tensor_maps("await_boxes", Lanes{address(op.counters, operand(0)), operand(1)}));
  }
  void emit(const ins::CountBits& /*op*/) { define(text("__popc(", operand(0), ')')); }
  void emit(const ins::QuickExp2& /*op*/) {
    for (int lane = 0; lane < lanes(); ++lane) define(dialect_.quick_exp2(operand(0, lane)));
  }
  static std::string word_of(const std::string& low, const std::string& high) {
    return text(low, " | (unsigned)", high, " << 16");
  }
  static std::string address(int buffer, const std::string& offset) { return text("&b", buffer, '[', offset, ']'); }

  void emit(const ins::Variable& /*op*/) {
    for (int lane = 0; lane < lanes(); ++lane) define(operand(0, lane), /*is_mutable=*/true);
  }
  void emit(const ins::Read& /*op*/) {
    for (int lane = 0; lane < lanes(); ++lane) define(operand(0, lane));
  }
  void emit(const ins::Write& /*op*/) {
    const Lanes& variable = registers_[instruction().operands[0]];
    for (int lane = 0; lane < variable.size(); ++lane) line(variable[lane], " = ", operand(1, lane), ";");
  }

  void emit(const ins::Loop& op) {
    const std::string counter = text("v", reg_);
    result() = {counter};
    line("#pragma unroll ", op.unroll);
    open(text("for (", register_type(code_.index_dtype), " ", counter, " = ", operand(0), "; ", counter, " < ",
              operand(1), "; ", counter, " += ", operand(2), ")"));
  }
  void emit(const ins::If& /*op*/) { open(text("if (", operand(0), ")")); }
  void emit(const ins::End& /*op*/) { close(); }

  void emit(const ins::Check& op) {
    line("if (!(", join(registers_[instruction().operands[0]], " && "), ")) ",
         dialect_.fail(op.fault == Fault::IndexOutOfRange ? "index out of range" : "integer division by zero"));
  }
  // These built-ins are what cooperative groups' `cluster.sync` and `map_shared_rank` are made of.
  void emit(const ins::Barrier& op) {
    line(op.whole_cluster ? "__cluster_barrier_arrive(); __cluster_barrier_wait();" : "__syncthreads();");
  }
  void emit(const ins::PeerLoad& op) {
    define(text("((const ", memory_type(dtype()), "*)__cluster_map_shared_rank(b", op.buffer, ", ", op.rank, "))[",
                operand(0), "]"));
  }
  void emit(const ins::WarpExchange& op) {
    const std::string mask = instruction().operands.size() > 1 ? text("(unsigned)", operand(1)) : text(op.mask);
    for (int lane = 0; lane < lanes(); ++lane)
      define(text("__shfl_xor_sync(0xffffffffu, ", operand(0, lane), ", ", mask, ")"));
  }

  const Instruction& instruction() const { return code_.instructions[reg_]; }
  Type type_of(Reg reg) const { return code_.instructions[reg].type; }
  DType dtype() const { return instruction().type.dtype; }
  int lanes() const { return instruction().type.lanes; }
  Lanes& result() { return registers_[reg_]; }
  const std::string& operand(int position, int lane = 0) const {
    return registers_[instruction().operands[position]].at(lane);
  }

  Lanes operands_from(int first) const {
    Lanes scalars;
    for (int position = first; position < instruction().operands.size(); ++position)
      scalars.push_back(operand(position));
    return scalars;
  }

  /// Declares the next lane of the result.
  void define(const std::string& value, bool is_mutable = false) {
    result().push_back(lanes() == 1 ? text("v", reg_) : text("v", reg_, "_", result().size()));
    line(is_mutable ? "" : "const ", register_type(dtype()), " ", result().back(), " = ", value, ";");
  }

  void line(const auto&... parts) { text_ += text(std::string(2 * depth_, ' '), parts..., '\n'); }
  void open(const std::string& head) {
    line(head, " {");
    ++depth_;
  }
  void close() {
    --depth_;
    line("}");
  }

  const Launch& launch_;
  bool is_inline_;
  const Code& code_;
  Dialect& dialect_;
  std::vector<Lanes> registers_;
  PackedLanes packed_;
  Reg reg_ = 0;
  size_t depth_ = 0;
  std::string text_;
};

}  // namespace

std::string print(std::span<const Launch> launches, Linkage linkage) {
  Dialect dialect;
  std::string functions;
  for (const Launch& launch : launches) functions += "\n" + FunctionPrinter(launch, linkage, dialect).print();
  return dialect.helpers() + functions;
}

int64_t dynamic_shared_bytes(const Launch& launch) {
  return launch.has_dynamic_shared ? shared_offsets(launch.code).back() : 0;
}

}  // namespace fusile::gpu
