#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "graph/scalar.h"
#include "index/expr.h"
#include "runtime/image.h"

namespace fusile {

/// The result of an instruction, named by the instruction's position.
using Reg = int;
constexpr Reg kNoReg = -1;

struct Type {
  DType dtype = DType::Opaque;  ///< Opaque if there is no result
  int lanes = 1;                ///< a power of two, but around a GroupMma
  bool operator==(const Type&) const = default;
};

/// The instructions of the loop IR. Each comment starts with the operands. Operands have the lanes of the result
/// unless noted. A register is visible until the End of the block that defines it.
namespace ins {

/// The same value in every lane.
struct Constant {
  Scalar value;
};
/// The kernel's size argument `id`, in the index dtype or as int64.
struct Size {
  int id;
};
/// A scalar in the index dtype that tells a worker which part of the kernel is its own.
struct Coordinate {
  enum class Kind : uint8_t {
    FirstTask,  ///< CPU: the call runs the tasks in [FirstTask, EndTask)
    EndTask,
    Block,   ///< GPU: blockIdx.x
    Thread,  ///< GPU: threadIdx.x
  } kind;
};
/// 0, 1, 2, ... in the index dtype.
struct Ramp {};
/// (scalar) in every lane.
struct Splat {};
/// (vector) or (vector, vector): the chosen lanes of the two end to end. One lane gives a scalar. A GPU
/// takes any number of vectors or scalars.
struct Shuffle {
  std::vector<int> lanes;
};
/// CPU: (table, indices): of a table of 16 lanes of 32 bits, those that the low four bits of the int32 indices choose.
/// With AVX2 the table may be 32 bytes, 16 twice over, and the indices 32 bytes below 16.
struct Lookup {};
/// CPU: (vector) as it is, computed before any later load. Where the registers are all but full, LLVM's
/// scheduler may otherwise put loads first, and spill them.
struct Pin {};
/// CPU: no vector stays in a register across this. Between two of them, a loop has all the registers to itself. LLVM
/// may otherwise keep what it has hoisted out of other loops, and spill that one's sums.
struct FreeRegisters {};
/// CPU: (sums, left, right): the last two are int32 words that hold elements of these dtypes. Each lane adds the dot
/// product of its two words.
struct DotWords {
  DType left;
  DType right;
};
/// CPU: acts on AMX's eight registers, each a square of 16 by 16 words.
struct Square {
  enum class Kind : uint8_t {
    Clear,
    Load,      ///< (offset, pitch), scalars in the buffer's elements
    Stream,    ///< as Load, for data that is not needed again soon
    Store,     ///< as Load
    Multiply,  ///< adds the product of the second square, as [row][step], and the third, as [step][column]
  } kind;
  std::array<int, 3> squares;
  int buffer = 0;
  DotWords elements = {};
};
/// GPU: a warp's matrix product of [16, 16] by [16, 8] 16-bit floats, added to float32 sums. Its operands are scalars:
/// four of each of two rows, four of a column, and then four sums, whose new values are its lanes. Thread t has the
/// rows t/4 and t/4 + 8, and the column t/4, each at the same quarter t%4 of the depth. Its sums are those of its rows
/// in the columns 2*(t%4) and the next. All 32 threads take part.
///
/// With float32 factors it has half as many steps and scalars, and rounds those to TF32.
struct Mma {};
/// GPU: (scalar offset): four matrices of 8 by 8 16-bit elements, from a shared buffer. Thread t gives the offset of
/// row t%8 of matrix t/8. Of each matrix, it gets the elements 2*(t%4) and the next of row t/4, or else of that column.
struct LoadMatrices {
  int buffer;
  bool transposes;
};
/// GPU: (right, left) or (right, left, sums): four warps each start to multiply 16 rows by one matrix. The result has
/// Mma's four sums for each 8 columns, and only AwaitMma takes it. A factor is a scalar offset into a shared buffer,
/// where it lies swizzled, in panels of so many elements of each row. Or the left one has Mma's eight scalars for each
/// 16 steps. Those must not stay the same throughout a loop, or ptxas 13 may give their registers to other values.
struct GroupMma {
  struct Factor {
    int buffer;
    int panel;  ///< 32 or 64
    int panel_pitch;
    bool rows_are_steps;  ///< or else its columns are
  };
  Factor right;
  std::optional<Factor> left;
  int steps;
};
/// GPU: (a GroupMma, or unfinished sums): its sums, once all but so many of the latest are finished. If any may still
/// run, the sums are unfinished, and may only pass through variables to another GroupMma or AwaitMma.
struct AwaitMma {
  int pending = 0;
};
/// GPU: (shared offset, offset) or (shared offset, offset, scalar mask): starts to copy 16 aligned bytes, or else
/// zeros.
struct StartCopy {
  int to;
  int from;
  bool is_reread;  ///< so it is worth a place in the first-level cache
};
/// GPU: makes a group of this thread's latest copies, and waits for all but so many of the latest groups.
struct AwaitCopies {
  int pending;
};
/// GPU: (map, offset, and for each dimension from the innermost a box's size, the tensor's, and an int64 stride): a
/// warp writes a tensor map for 16-bit elements, which its own threads may then use. A box's rows are 128 bytes. A map
/// takes 128 bytes, and may lie up to as many past its offset.
struct MakeTensorMap {
  int maps;
  int draft;  ///< 32 words of shared memory
  int tensor;
};
/// GPU: (offset): sets up a counter in shared memory, for rounds of so many box copies.
struct ExpectBoxes {
  int counters;
  int count;
};
/// GPU: (shared offset, map, counter, coordinates): starts to copy a box, swizzled, with zeros outside the tensor.
struct StartBoxCopy {
  int to;
  int maps;
  int counters;
  int bytes;
};
/// GPU: (counter, parity): waits for the latest round of that parity.
struct AwaitBoxes {
  int counters;
};
/// GPU: (int32): how many of its bits are set.
struct CountBits {};
/// GPU: (float32): two to that power, with an error of 2 ulp, and zero in place of a subnormal.
struct QuickExp2 {};
/// GPU: lets the next kernel start, and waits for the last one to finish. It comes before any store. The kernel
/// starts early only if what it loads before this cannot be changing.
struct AwaitLaunch {};
/// As in the graph, except that an integer Div or Rem never divides by 0, or a signed minimum by -1. A Bitcast may
/// give other lanes: on a GPU, only between pairs of 16-bit elements and words.
struct Apply {
  ScalarOp op;
};
/// (left, right): Add, Sub or Mul that cannot overflow, or Div or Rem of a non-negative by a positive index.
struct IndexMath {
  ScalarOp op;
};
/// (offset) or (offset, mask), the offset in elements. A scalar offset means consecutive elements, and a vector one a
/// gather. The mask is a bool for each lane or one for all; a lane that it excludes touches no memory and reads zero.
struct Load {
  int buffer;
  int alignment;  ///< proven, in bytes, of the first lane's address
};
/// (value, offset) or (value, offset, mask), as for Load.
struct Store {
  int buffer;
  int alignment;
  bool streaming = false;  ///< a hint to bypass the caches; the printer fences before the kernel returns
  /// GPU: each lane is combined with the element that is there, atomically. Elements have 4 or 8 bytes.
  std::optional<ScalarOp> combine = {};
};
/// CPU: (scalar offset): a hint, harmless at any address, that brings a line as far as the second-level cache.
struct Prefetch {
  int buffer;
};
/// (initial value): a mutable register. Only Read and Write take it as an operand.
struct Variable {};
/// (variable)
struct Read {};
/// (variable, value)
struct Write {};
/// (start, stop, step), scalars with a positive step. It opens a block, and its result is the counter.
struct Loop {
  int unroll = 1;  ///< a loop of at most this many constant trips is unrolled fully
};
/// (scalar bool) opens a block.
struct If {};
struct End {};
/// (bool of any lanes): faults unless every lane is true. An index and its bound may follow, as int64, for the message.
struct Check {
  Fault fault;
};
/// GPU: waits for the block, and makes its shared memory visible.
struct Barrier {
  bool whole_cluster = false;  ///< the same for all blocks of the cluster
};
/// GPU: (scalar offset): one element of a shared buffer of block `rank` in this cluster, which must be running.
struct PeerLoad {
  int buffer;
  int rank;
};
/// GPU: (value) or (value, scalar mask): as held by the thread whose number differs in the mask. All 32 threads of the
/// warp take part.
struct WarpExchange {
  int mask = 0;
};

}  // namespace ins

struct Instruction {
  std::variant<ins::Constant, ins::Size, ins::Coordinate, ins::Ramp, ins::Splat, ins::Shuffle, ins::Apply,
               ins::IndexMath, ins::Load, ins::Store, ins::Prefetch, ins::Variable, ins::Read, ins::Write, ins::Loop,
               ins::If, ins::End, ins::Check, ins::Barrier, ins::PeerLoad, ins::WarpExchange, ins::Lookup, ins::Mma,
               ins::AwaitLaunch, ins::Pin, ins::FreeRegisters, ins::DotWords, ins::Square, ins::LoadMatrices,
               ins::GroupMma, ins::AwaitMma, ins::StartCopy, ins::AwaitCopies, ins::CountBits, ins::QuickExp2,
               ins::MakeTensorMap, ins::ExpectBoxes, ins::StartBoxCopy, ins::AwaitBoxes>
      op;
  Type type = {};
  std::vector<Reg> operands = {};
};

/// One launch of a kernel: a function over buffers and sizes, in which every decision of the schedule has been made.
/// In memory a bool is one byte.
struct Code {
  struct Buffer {
    enum class Space : uint8_t {
      Argument,  ///< these come first: the body's buffers, then any scratch memory
      Local,     ///< private to a thread
      Shared,    ///< GPU: private to a block
    };
    Space space;
    DType dtype;
    int alignment;         ///< proven, in bytes
    int64_t elements = 0;  ///< not for arguments
    bool written = true;
    bool shares_memory = false;
  };
  std::vector<Buffer> buffers;
  int size_count = 0;
  DType index_dtype = DType::Int64;
  std::vector<Instruction> instructions;
};

}  // namespace fusile
