#include "backend/cpu/llvm/printer.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "backend/cpu/llvm/ir_atoms.h"
#include "backend/cpu/llvm/ir_masks.h"
#include "backend/cpu/llvm/ir_operations.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

/// By register: whether it is a float32 that needs no rounding to bfloat16, as after `abs` or `max`.
std::vector<bool> find_exact_bfloat16(const Code& code) {
  using enum ScalarOp;
  constexpr std::array kExact{Copy, Select, Neg, Abs, Min, Max, Floor, Ceil, Trunc, Round};
  std::vector<bool> fits;
  for (const Instruction& each : code.instructions) {
    const auto is_narrow = [&](Reg reg) {
      const DType dtype = code.instructions[reg].type.dtype;
      return fits[reg] || dtype == DType::BFloat16 || dtype == DType::Bool;
    };
    const auto* constant = std::get_if<ins::Constant>(&each.op);
    const auto* apply = std::get_if<ins::Apply>(&each.op);
    const bool is_exact = apply != nullptr ? apply->op == Cast || std::ranges::count(kExact, apply->op) > 0
                                           : std::holds_alternative<ins::Splat>(each.op);
    fits.push_back(each.type.dtype == DType::Float32 &&
                   (constant != nullptr ? convert(constant->value, DType::BFloat16) == constant->value
                                        : is_exact && std::ranges::all_of(each.operands, is_narrow)));
  }
  return fits;
}

IrValue i32(int value) { return literal({"i32"}, value); }

IrType pointer_to(const IrType& type) { return {text(type, '*')}; }

/// In memory a bool is a byte.
IrType memory_type(Type type) { return ir_type({type.dtype == DType::Bool ? DType::UInt8 : type.dtype, type.lanes}); }

int64_t padded_bytes(const Code::Buffer& local) {
  return divide_up(local.elements * byte_size(local.dtype), local.alignment) * local.alignment;
}

class Printer {
 public:
  Printer(const Code& code, const CpuInfo& processor, IrWriter& ir)
      : code_(code),
        processor_(processor),
        ir_(ir),
        values_(code.instructions.size()),
        parameter_count_(workspace_bytes(code) > 0 ? static_cast<int>(code.buffers.size()) : argument_count()) {}

  /// `noalias` applies only to parameters, so the work is a function of its own that the entry point calls.
  void print(const std::string& name) {
    std::vector<std::string> parameters;
    for (int id = 0; id < parameter_count_; ++id) {
      const IrValue pointer = buffer(id);
      parameters.push_back(text(pointer.type, code_.buffers[id].shares_memory ? " " : " noalias ", pointer.name));
    }
    parameters.emplace_back(kOtherParameters);
    ir_.line(text("define internal i32 @", name, ".work(", join(parameters), ") nounwind {"));
    allocate_locals();
    if (has_squares_) configure_squares(ir_);
    for (reg_ = 0; reg_ < std::ssize(values_); ++reg_) {
      values_[reg_] = std::visit([&](const auto& op) { return write(op); }, instruction().op);
    }
    leave(Fault::None);
    ir_.line("}\n");
    print_entry_point(name);
  }

 private:
  static constexpr std::string_view kOtherParameters =
      "i64* %sizes, i64 %first_task, i64 %end_task, i8* %workspace, i64* %details";

  void print_entry_point(const std::string& name) {
    ir_.line(text("define i32 @", name, "(i8** %buffers, ", kOtherParameters, ") nounwind {"));
    std::vector<std::string> arguments;
    int64_t used = 0;
    for (int id = 0; id < parameter_count_; ++id) {
      const IrValue pointer = id < argument_count()
                                  ? load_element({{"i8**"}, "%buffers"}, {"i8*"}, id)
                                  : ir_.define({"i8*"}, text("getelementptr i8, i8* %workspace, i64 ", used));
      if (id >= argument_count()) used += padded_bytes(code_.buffers[id]);
      arguments.push_back(text(ir_.cast("bitcast", pointer, buffer(id).type.element)));
    }
    arguments.emplace_back(kOtherParameters);
    ir_.statement(text("ret ", ir_.define({"i32"}, text("call i32 @", name, ".work(", join(arguments), ')'))));
    ir_.line("}\n");
  }

  int argument_count() const {
    return static_cast<int>(std::ranges::count(code_.buffers, Code::Buffer::Space::Argument, &Code::Buffer::space));
  }
  IrType element_of(int id) const { return memory_type({code_.buffers[id].dtype}); }
  IrValue buffer(int id) const { return {pointer_to(element_of(id)), text("%buffer", id)}; }

  const Instruction& instruction() const { return code_.instructions[reg_]; }
  IrType result_type() const { return ir_type(instruction().type); }
  const IrValue& operand(int position) const { return values_[instruction().operands[position]]; }
  Type operand_type(int position) const { return code_.instructions[instruction().operands[position]].type; }

  /// Stack slots come first, where LLVM turns them into registers.
  void allocate_locals() {
    ir_.statement("%spare = alloca i64, align 64");
    allocate_lanes(ir_);
    for (int id = parameter_count_; id < std::ssize(code_.buffers); ++id) {
      const Code::Buffer& local = code_.buffers[id];
      ir_.statement(
          text(buffer(id).name, " = alloca ", element_of(id), ", i64 ", local.elements, ", align ", local.alignment));
    }
    for (reg_ = 0; reg_ < std::ssize(values_); ++reg_) {
      const auto& op = instruction().op;
      if (std::holds_alternative<ins::Variable>(op) || std::holds_alternative<ins::Loop>(op)) {
        const IrType type = ir_type(operand_type(0));
        ir_.statement(text(slot(reg_, type).name, " = alloca ", type));
      }
      if (const auto* store = std::get_if<ins::Store>(&op)) streams_ |= store->streaming;
      const bool is_pure = std::holds_alternative<ins::Apply>(op) || std::holds_alternative<ins::IndexMath>(op) ||
                           std::holds_alternative<ins::Splat>(op) || std::holds_alternative<ins::Shuffle>(op);
      is_constant_.push_back(
          std::holds_alternative<ins::Constant>(op) || std::holds_alternative<ins::Ramp>(op) ||
          (is_pure && std::ranges::all_of(instruction().operands, [&](Reg reg) { return is_constant_[reg]; })));
      has_squares_ |= std::holds_alternative<ins::Square>(op);
    }
  }
  static IrValue slot(Reg reg, const IrType& type) { return {pointer_to(type), text("%slot", reg)}; }
  void assign(Reg reg, const IrValue& value) { ir_.statement(text("store ", value, ", ", slot(reg, value.type))); }
  IrValue fetch(Reg reg, const IrType& type) { return ir_.define(type, text("load ", type, ", ", slot(reg, type))); }

  IrValue load_element(const IrValue& array, const IrType& type, int position) {
    const IrValue pointer = ir_.define(array.type, text("getelementptr ", type, ", ", array, ", i64 ", position));
    return ir_.define(type, text("load ", type, ", ", pointer));
  }

  void leave(Fault fault) {
    if (streams_) ir_.statement("fence seq_cst");
    if (has_squares_) release_squares(ir_);
    ir_.statement(text("ret i32 ", static_cast<int>(fault)));
  }

  /// Goes on in a new block if `condition` holds, and else at `end<reg>`.
  void enter_if(const IrValue& condition) {
    ir_.statement(text("br ", condition, ", label %body", reg_, ", label %end", reg_));
    ir_.line(text("body", reg_, ':'));
  }

  IrValue write(const ins::Constant& constant) {
    const DType dtype = instruction().type.dtype;
    return literal(result_type(),
                   is_half(dtype) ? Scalar(static_cast<int64_t>(to_bits(constant.value, dtype))) : constant.value);
  }

  IrValue write(const ins::Size& size) {
    return ir_.cast("trunc", load_element({{"i64*"}, "%sizes"}, {"i64"}, size.id), result_type().element);
  }

  IrValue write(const ins::Coordinate& coordinate) {
    const bool first = coordinate.kind == ins::Coordinate::Kind::FirstTask;
    FUSILE_CHECK(first || coordinate.kind == ins::Coordinate::Kind::EndTask);
    return ir_.cast("trunc", {{"i64"}, first ? "%first_task" : "%end_task"}, result_type().element);
  }

  IrValue write(const ins::Ramp& /*ramp*/) {
    std::vector<int> lanes(instruction().type.lanes);
    std::iota(lanes.begin(), lanes.end(), 0);
    return literals(result_type(), lanes);
  }

  IrValue write(const ins::Splat& /*splat*/) {
    const int lanes = instruction().type.lanes;
    if (operand(0).is_constant()) return {result_type(), text('<', join(std::vector(lanes, operand(0))), '>')};
    return ir_.splat(operand(0), lanes);
  }

  IrValue write(const ins::Shuffle& shuffle) {
    const int width = operand(0).type.lanes;
    if (shuffle.lanes.size() == 1) return ir_.extract(operand(shuffle.lanes[0] / width), shuffle.lanes[0] % width);
    return ir_.define(result_type(), text("shufflevector ", operand(0), ", ", values_[instruction().operands.back()],
                                          ", ", literals(result_type().with("i32"), shuffle.lanes)));
  }

  IrValue write(const ins::Lookup& /*lookup*/) { return write_lookup(ir_, processor_, operand(0), operand(1)); }

  IrValue write(const ins::Pin& /*pin*/) {
    if (instruction().type.lanes > processor_.lanes()) return operand(0);
    return ir_.define(result_type(), text("call ", result_type(), R"( asm sideeffect "", "=)",
                                          processor_.is_arm() ? 'w' : 'v', ",0\"(", operand(0), ") nounwind"));
  }

  IrValue write(const ins::FreeRegisters& /*free*/) {
    std::vector<std::string> clobbered;
    for (int i = 0; i < processor_.vector_registers(); ++i)
      clobbered.push_back(text(processor_.is_arm() ? "~{v" : "~{xmm", i, '}'));
    ir_.line(text(R"(call void asm sideeffect "", ")", join(clobbered, ","), R"("() nounwind)"));
    return {};
  }

  IrValue write(const ins::DotWords& dot) { return write_dot_words(ir_, dot, operand(0), operand(1), operand(2)); }

  IrValue write(const ins::Square& square) {
    std::vector<IrValue> memory;
    if (!instruction().operands.empty()) {
      memory = {ir_.cast("bitcast", element_pointer(square.buffer, instruction().operands[0]), "i8*"),
                ir_.binary("mul", ir_.cast("sext", operand(1), "i64"), byte_size(code_.buffers[square.buffer].dtype))};
    }
    write_square(ir_, square, memory);
    return {};
  }

  IrValue write(const ins::Apply& apply) {
    const DType dtype = operand_type(0).dtype;
    if (instruction().type.dtype == DType::BFloat16 && apply.op == ScalarOp::Cast &&
        fits_bfloat16_[instruction().operands[0]])
      return truncate_to_bfloat16(ir_, operand(0));
    if (apply.op == ScalarOp::Cast) return write_cast(ir_, processor_, operand(0), dtype, instruction().type.dtype);
    if (apply.op == ScalarOp::Bitcast) return ir_.bitcast(operand(0), result_type());
    std::vector<IrValue> operands;
    for (const Reg reg : instruction().operands) operands.push_back(values_[reg]);
    return write_operation(ir_, apply.op, dtype, operands);
  }

  /// No `nsw`: the index of a masked lane may be anything, and must not become poison.
  IrValue write(const ins::IndexMath& math) {
    if (math.op != ScalarOp::Div && math.op != ScalarOp::Rem)
      return write_operation(ir_, math.op, code_.index_dtype, {operand(0), operand(1)});
    const std::string_view opcode = math.op == ScalarOp::Div ? "udiv" : "urem";
    const bool is_plain = is_constant_[instruction().operands[1]] || instruction().type.lanes > 1;
    return is_plain ? ir_.binary(opcode, operand(0), operand(1)) : ir_.divide(opcode, operand(0), operand(1));
  }

  /// Where a load or a store goes, and how LLVM's masked intrinsics name that.
  struct Address {
    IrValue pointer;
    IrValue alignment;
    std::optional<IrValue> mask;
    bool scattered;
    std::string overload;
  };

  /// The offset is operand `position`, and the mask, if any, follows it.
  Address address(int id, int alignment, const IrType& type, int position) {
    const bool scattered = operand(position).type.lanes > 1;
    std::optional<IrValue> mask;
    if (std::ssize(instruction().operands) > position + 1) mask = ir_.splat(operand(position + 1), type.lanes);
    const IrValue pointer = element_pointer(id, instruction().operands[position]);
    const std::string element = element_of(id).mangled();
    const std::string vector = text('v', type.lanes, element);
    if (scattered) {
      return {pointer, i32(byte_size(code_.buffers[id].dtype)), mask.value_or(literal(type.with("i1"), 1)), true,
              text(vector, ".v", type.lanes, "p0", element)};
    }
    const IrValue whole = ir_.cast("bitcast", pointer, pointer_to(type).element);
    return {whole, i32(alignment), mask, false, text(vector, ".p0", vector)};
  }

  /// A sum is taken a term at a time, so that what is the same throughout a loop becomes one pointer outside it.
  IrValue element_pointer(int id, Reg offset) {
    const Instruction& source = code_.instructions[offset];
    const auto* math = std::get_if<ins::IndexMath>(&source.op);
    const bool is_sum = math != nullptr && math->op == ScalarOp::Add && source.type.lanes == 1;
    const IrValue base = is_sum ? element_pointer(id, source.operands[0]) : buffer(id);
    const IrValue& step = values_[is_sum ? source.operands[1] : offset];
    return ir_.define(step.type.with(buffer(id).type.element),
                      text("getelementptr ", element_of(id), ", ", base, ", ", step));
  }

  /// Of a load or a store of consecutive elements.
  bool has_variable_mask(const Address& at, const IrType& type) const {
    return at.mask && !at.scattered && type.lanes > 1 && type.lanes <= kMaxMaskedLanes &&
           !is_constant_[instruction().operands.back()];
  }

  /// A masked scalar goes to a spare stack slot when its mask is false, and so needs no branch.
  IrValue pointer_or_spare(const Address& at) {
    if (!at.mask) return at.pointer;
    static const IrValue kSpare{{"i64*"}, "%spare"};
    return ir_.select(*at.mask, at.pointer, ir_.cast("bitcast", kSpare, at.pointer.type.element));
  }

  IrValue write(const ins::Load& load) {
    const IrType type = memory_type(instruction().type);
    const IrValue zero{type, "zeroinitializer"};
    Address at = address(load.buffer, load.alignment, type, 0);
    const int bytes = byte_size(instruction().type.dtype);
    IrValue value;
    if (has_variable_mask(at, type) && operand_type(1).lanes == 1) {
      // All lanes agree, as in a padded image with its channels last. Choosing an address spares the vector units.
      const IrValue from = ir_.select(operand(1), at.pointer, ir_.zeros(type));
      value = ir_.define(type, text("load ", type, ", ", from, ", align ", at.alignment.name));
    } else if (has_variable_mask(at, type) && needs_loop(processor_, bytes, type.lanes)) {
      value = load_by_lanes(ir_, type, at.pointer, *at.mask, reg_);
    } else if (at.mask && type.lanes > 1) {
      if (has_variable_mask(at, type) && type.lanes * bytes > 4 * processor_.lanes())
        at.mask = opaque_mask(ir_, *at.mask);
      value = ir_.call(type, text("llvm.masked.", at.scattered ? "gather." : "load.", at.overload),
                       {at.pointer, at.alignment, *at.mask, zero});
    } else {
      value = ir_.define(type, text("load ", type, ", ", pointer_or_spare(at), ", align ", at.alignment.name));
      if (at.mask) value = ir_.select(*at.mask, value, zero);
    }
    return instruction().type.dtype == DType::Bool ? ir_.compare("icmp ne", value, zero) : value;
  }

  IrValue write(const ins::Store& store) {
    const IrValue value = ir_.cast("zext", operand(0), element_of(store.buffer).element);
    const Address at = address(store.buffer, store.alignment, value.type, 1);
    if (has_variable_mask(at, value.type) &&
        needs_loop(processor_, byte_size(operand_type(0).dtype), value.type.lanes)) {
      store_by_lanes(ir_, value, at.pointer, *at.mask, reg_);
      return {};
    }
    if (at.mask && value.type.lanes > 1) {
      return ir_.call({"void"}, text("llvm.masked.", at.scattered ? "scatter." : "store.", at.overload),
                      {value, at.pointer, at.alignment, *at.mask});
    }
    // LLVM would cut a misaligned streaming store into scalars.
    const bool streams =
        store.streaming && store.alignment >= std::min(value.type.lanes * byte_size(operand_type(0).dtype), 64);
    ir_.statement(text("store ", value, ", ", pointer_or_spare(at), ", align ", at.alignment.name,
                       streams ? ", !nontemporal !{i32 1}" : ""));
    return {};
  }

  IrValue write(const ins::Prefetch& prefetch) {
    const IrValue pointer = ir_.cast("bitcast", element_pointer(prefetch.buffer, instruction().operands[0]), "i8*");
    const IrValue for_reading = i32(0);
    // Fetching into the first level instead makes large reductions a tenth slower or more.
    const IrValue second_level = i32(2);
    const IrValue data_cache = i32(1);
    return ir_.call({"void"}, "llvm.prefetch.p0i8", {pointer, for_reading, second_level, data_cache});
  }

  IrValue write(const ins::Variable& /*variable*/) {
    assign(reg_, operand(0));
    return {};
  }

  IrValue write(const ins::Read& /*read*/) { return fetch(instruction().operands[0], result_type()); }

  IrValue write(const ins::Write& /*write*/) {
    assign(instruction().operands[0], operand(1));
    return {};
  }

  IrValue write(const ins::Loop& /*loop*/) {
    assign(reg_, operand(0));
    ir_.statement(text("br label %loop", reg_));
    ir_.line(text("loop", reg_, ':'));
    IrValue counter = fetch(reg_, operand(0).type);
    enter_if(ir_.compare("icmp slt", counter, operand(1)));
    open_blocks_.push_back(reg_);
    return counter;
  }

  IrValue write(const ins::If& /*branch*/) {
    enter_if(operand(0));
    open_blocks_.push_back(reg_);
    return {};
  }

  IrValue write(const ins::End& /*end*/) {
    const Reg block = open_blocks_.back();
    open_blocks_.pop_back();
    const Instruction& opener = code_.instructions[block];
    const bool is_loop = std::holds_alternative<ins::Loop>(opener.op);
    if (is_loop) assign(block, ir_.binary("add nsw", values_[block], values_[opener.operands[2]]));
    ir_.statement(text("br label ", is_loop ? "%loop" : "%end", block));
    ir_.line(text("end", block, ':'));
    return {};
  }

  /// `passed` has a bit for each lane.
  IrValue in_first_failed_lane(const IrValue& value, const IrValue& passed) {
    if (value.type.lanes == 1) return value;
    const IrValue lane =
        ir_.call(passed.type, text("llvm.cttz.", passed.type), {ir_.binary("xor", passed, -1), literal({"i1"}, 0)});
    return ir_.define({value.type.element}, text("extractelement ", value, ", ", lane));
  }

  IrValue write(const ins::Check& check) {
    const IrType bits{text('i', operand(0).type.lanes)};
    const IrValue passed = ir_.bitcast(operand(0), bits);
    enter_if(ir_.compare("icmp ne", passed, literal(bits, -1)));
    for (int k = 1; k < std::ssize(instruction().operands); ++k) {
      const IrValue detail = ir_.define({"i64*"}, text("getelementptr i64, i64* %details, i64 ", k - 1));
      ir_.statement(text("store ", in_first_failed_lane(operand(k), passed), ", ", detail));
    }
    leave(check.fault);
    ir_.line(text("end", reg_, ':'));
    return {};
  }

  static IrValue write(const auto& /*other*/) { FUSILE_FAIL("a GPU instruction in a CPU kernel"); }

  const Code& code_;
  const CpuInfo& processor_;
  IrWriter& ir_;
  std::vector<IrValue> values_;
  const std::vector<bool> fits_bfloat16_ = find_exact_bfloat16(code_);
  std::vector<bool> is_constant_;  ///< by register: LLVM will fold it
  int parameter_count_;            ///< of the buffers; the others are on the stack
  Reg reg_ = 0;                    ///< the instruction being printed
  std::vector<Reg> open_blocks_;
  bool streams_ = false;
  bool has_squares_ = false;
};

}  // namespace

int64_t workspace_bytes(const Code& code) {
  // Fusile does not choose its threads' stacks, which OMP_STACKSIZE can make very small.
  constexpr int64_t kMaxStackBytes = 8 << 10;
  int64_t bytes = 0;
  for (const Code::Buffer& buffer : code.buffers) {
    if (buffer.space == Code::Buffer::Space::Local) bytes += padded_bytes(buffer);
  }
  return bytes > kMaxStackBytes ? bytes : 0;
}

void print(const Code& code, const std::string& name, const CpuInfo& processor, IrWriter& ir) {
  Printer(code, processor, ir).print(name);
}

}  // namespace fusile::cpu
