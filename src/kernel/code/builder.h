#pragma once

#include <functional>
#include <map>
#include <unordered_map>
#include <vector>

#include "kernel/code/code.h"

namespace fusile {

/// Appends instructions to a Code. It shares equal pure instructions, and splats a scalar that meets a vector.
///
/// Schedules keep their index arithmetic symbolic, so that the simplifier sees all of it: `name` turns a register into
/// an expression, `lane` is the position in a vector, and `index` turns an expression back into a register.
class CodeBuilder {
 public:
  /// Replaces an operation by others, or returns kNoReg to keep it. This is how a target inlines its vector math.
  using Expander = std::function<Reg(CodeBuilder&, ScalarOp, const std::vector<Reg>&)>;

  /// `code` holds the signature: the arguments, the number of sizes and the index dtype.
  explicit CodeBuilder(Code code, Expander expander = {});
  Code finish() && { return std::move(code_); }

  Type type(Reg reg) const { return code_.instructions[reg].type; }
  const Instruction& instruction(Reg reg) const { return code_.instructions[reg]; }
  DType index_dtype() const { return code_.index_dtype; }
  const Code::Buffer& buffer(int id) const { return code_.buffers[id]; }
  /// A new local or shared buffer.
  int allocate(Code::Buffer::Space space, DType dtype, int64_t elements, int alignment = 64);

  /// Any instruction, as it is.
  Reg append(Instruction instruction);

  /// `value` is converted to the dtype.
  Reg constant(Scalar value, Type type);
  Reg apply(ScalarOp op, std::vector<Reg> operands);
  Reg cast(Reg value, DType dtype);
  Reg bitcast(Reg value, DType dtype);
  /// The same bits as a vector of wider or narrower lanes.
  Reg reinterpret(Reg value, DType dtype);
  /// `value` if it has that many lanes, else its splat.
  Reg widen(Reg value, int lanes);
  Reg shuffle(std::vector<Reg> vectors, std::vector<int> lanes);
  /// Combines the lanes in a fixed tree, giving a scalar.
  Reg combine_lanes(ScalarOp combine, Reg vector);
  /// Of so many threads of a warp, which are `spacing` apart. Both are powers of two, and the whole warp takes part.
  Reg combine_threads(ScalarOp combine, Reg value, int threads, int spacing = 1);
  /// Combines one or more values in a balanced tree.
  Reg combine_all(ScalarOp combine, std::span<const Reg> values);
  /// The conjunction of two masks. kNoReg is the mask that excludes nothing.
  Reg both(Reg left, Reg right);

  /// A variable for an index register, scalar or vector, whose used values are in [0, extent).
  Expr name(Reg reg, const Expr& extent);
  Expr coordinate(ins::Coordinate::Kind kind, const Expr& extent);
  static Expr lane(int lanes) { return Expr::variable(Role::Lane, 0, lanes); }
  /// A vector if the expression holds a lane or names a vector, else a scalar.
  Reg index(const Expr& value) { return compute(value, index_dtype()); }
  /// The same as int64 data, which is right even where an index would overflow.
  Reg data(const Expr& value);
  /// The same for a value that is known to be an index, whatever the sizes are.
  Reg index_as_data(const Expr& value);
  /// Whether an int64 is known to fit int32, to which it is then cast for free.
  bool is_narrow(Reg value) const { return narrow_.contains(value); }
  /// The mask of `left < right`: kNoReg if that is proven, and a scalar if all lanes are proven to agree.
  Reg less(const Expr& left, const Expr& right);

  /// Reads with the cheapest access that the offset allows: a scalar if it is the same for all lanes, consecutive
  /// elements, or a gather. Alignment is derived from the offset. Lanes that the mask excludes hold any value.
  Reg load(int buffer, const Expr& offset, Reg mask = kNoReg);
  /// The same for writing. A scalar value is splat if the offset varies by lane.
  void store(int buffer, const Expr& offset, Reg value, Reg mask = kNoReg, bool streaming = false);

  void combine_atomically(int buffer, const Expr& offset, Reg value, Reg mask, ScalarOp combine);

  Reg variable(Reg initial);
  Reg read(Reg variable);
  void write(Reg variable, Reg value);

  /// Runs `body` for each counter in [start, stop), with `start >= 0`. The counter's extent is `limit`, or else
  /// `stop`, which must then be an expression of sizes. A loop of no trips, or of one, leaves no loop behind.
  void loop(const Expr& start, const Expr& stop, const std::function<void(const Expr&)>& body, int unroll = 1,
            const std::optional<Expr>& limit = {});
  /// Runs `body` if the scalar mask holds.
  void when(Reg condition, const std::function<void()>& body);

 private:
  Reg share(Instruction instruction);
  std::optional<int64_t> integer_in(Reg reg) const;
  /// The int32 that an int64 has been widened from.
  struct Narrow {
    Reg reg;
    Range range;
  };
  std::optional<Narrow> narrow_of(Reg reg);
  std::optional<Narrow> narrow_beside(Reg reg, const Range& others);
  Reg widened(const Narrow& narrow);
  Reg apply_in_32_bits(ScalarOp op, const std::vector<Reg>& operands);
  /// Whether every step of it fits 32 bits.
  static bool is_small(const Expr& value);
  Reg index_math(ScalarOp op, Reg left, Reg right);
  int match_lanes(std::vector<Reg>& operands);
  Reg compute(const Expr& value, DType dtype);
  Reg fold(ScalarOp op, std::span<const Expr> operands, DType dtype);
  Reg divide(const Expr& value, DType dtype);
  void block(const std::function<void()>& body);
  struct Address;
  Address address(int buffer, const Expr& offset, Reg mask);

  Code code_;
  Expander expander_;
  std::unordered_map<Reg, Narrow> narrow_;
  struct IndexHash {
    size_t operator()(const std::pair<Expr, DType>& key) const { return key.first.hash(); }
  };
  /// Per open block, the pure instructions and the index expressions that it has computed.
  struct Scope {
    std::map<std::vector<int64_t>, Reg> instructions;
    std::unordered_map<std::pair<Expr, DType>, Reg, IndexHash> indices;
  };
  std::vector<Scope> scopes_{1};
};

}  // namespace fusile
