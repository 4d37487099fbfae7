#include "backend/cpu/schedules/gemv/byte_tables.h"

namespace fusile::cpu {
namespace {

constexpr int kHalf = kByteLanes / 2;

std::vector<int> lanes_by(int count, const auto& source_of) {
  std::vector<int> lanes(count);
  for (int lane = 0; lane < count; ++lane) lanes[lane] = source_of(lane);
  return lanes;
}

}  // namespace

ByteTable split_table(CodeBuilder& code, Reg table) {
  // Each half gets the low bytes of four entries and their high bytes, and then those of the four that are 8 further.
  const auto source_of = [](int lane) {
    return 4 * (lane % 4 + lane / kHalf * 4 + lane % kHalf / 8 * 8) + 2 + lane / 4 % 2;
  };
  const Reg bytes = code.shuffle({code.reinterpret(table, DType::UInt8)}, lanes_by(kByteLanes, source_of));
  // LLVM would merge the shuffles, and then cross the halves twice as often.
  const Reg words = code.append({ins::Pin{}, {DType::Int32, kByteLanes / 4}, {code.reinterpret(bytes, DType::Int32)}});
  const auto plane = [&](int byte) {
    const auto word_of = [&](int lane) { return lane % 2 * 4 + lane / 2 % 2 * 2 + byte; };
    return code.reinterpret(code.shuffle({words}, lanes_by(kByteLanes / 4, word_of)), DType::UInt8);
  };
  return {plane(0), plane(1)};
}

std::array<Reg, kVectorsOfBytes> look_up(CodeBuilder& code, const ByteTable& table, Reg codes) {
  const Reg indices =
      code.apply(ScalarOp::And, {code.cast(codes, DType::UInt8), code.constant(int64_t{15}, {DType::UInt8})});
  const auto chosen = [&](Reg plane) { return code.append({ins::Lookup{}, code.type(plane), {plane, indices}}); };
  const std::vector planes{chosen(table.low), chosen(table.high)};
  const auto number = [&](int64_t value) { return code.constant(value, {DType::Int32}); };
  std::array<Reg, kVectorsOfBytes> values{};
  for (int first = 0; first < kVectorsOfBytes; first += 2) {
    const auto source_of = [&](int lane) {
      return lane % 2 * kByteLanes + lane / kHalf * kHalf + 4 * first + lane % kHalf / 2;
    };
    const Reg pairs = code.reinterpret(code.shuffle(planes, lanes_by(kByteLanes, source_of)), DType::Int32);
    values[first] = code.bitcast(code.apply(ScalarOp::Shl, {pairs, number(16)}), DType::Float32);
    values[first + 1] = code.bitcast(code.apply(ScalarOp::And, {pairs, number(-65536)}), DType::Float32);
  }
  return values;
}

std::vector<int> codes_in_vector(int vector) {
  return lanes_by(kByteLanes / kVectorsOfBytes,
                  [&](int lane) { return lane / 4 * kHalf + vector / 2 * 8 + lane % 4 * 2 + vector % 2; });
}

}  // namespace fusile::cpu
