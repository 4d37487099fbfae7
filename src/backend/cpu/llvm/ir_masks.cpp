#include "backend/cpu/llvm/ir_masks.h"

#include "support/text.h"

namespace fusile::cpu {
namespace {

IrValue bits_of(IrWriter& ir, const IrValue& mask) { return ir.bitcast(mask, {text('i', mask.type.lanes)}); }

IrValue slot_for(IrWriter& ir, const IrType& type) { return ir.bitcast({{"i64*"}, "%lanes"}, {text(type, '*')}); }

/// Goes on in the block `part<name>` unless all the bits are set, and else in `whole<name>`.
void branch(IrWriter& ir, const IrValue& bits, int name) {
  const IrValue is_whole = ir.compare("icmp eq", bits, literal(bits.type, -1));
  ir.statement(text("br ", is_whole, ", label %whole", name, ", label %part", name));
  ir.line(text("part", name, ':'));
}

/// From the block `part<name>` to the block `copied<name>`.
void copy_lanes(IrWriter& ir, const std::string& element, const IrValue& from, const IrValue& to, const IrValue& bits,
                int name) {
  ir.statement(text("br label %next", name));
  ir.line(text("next", name, ':'));
  const IrValue left = ir.define(
      bits.type, text("phi ", bits.type, " [", bits.name, ", %part", name, "], [%rest", name, ", %lane", name, ']'));
  const IrValue is_done = ir.compare("icmp eq", left, literal(bits.type, 0));
  ir.statement(text("br ", is_done, ", label %copied", name, ", label %lane", name));
  ir.line(text("lane", name, ':'));
  const IrValue first = ir.call(bits.type, text("llvm.cttz.", bits.type), {left, literal({"i1"}, 1)});
  const IrValue lane = ir.cast("zext", first, "i64");
  const auto at = [&](const IrValue& vector) {
    const IrValue elements = ir.bitcast(vector, {element + '*'});
    return ir.define(elements.type, text("getelementptr ", element, ", ", elements, ", ", lane));
  };
  const IrValue value = ir.define({element}, text("load ", element, ", ", at(from), ", align 1"));
  ir.statement(text("store ", value, ", ", at(to), ", align 1"));
  ir.statement(text("%rest", name, " = and ", left, ", ", ir.binary("add", left, -1).name));
  ir.statement(text("br label %next", name));
  ir.line(text("copied", name, ':'));
}

void join_at(IrWriter& ir, std::string_view next_block, int name) {
  ir.statement(text("br label %moved", name));
  ir.line(text(next_block, name, ':'));
}

}  // namespace

bool needs_loop(const CpuInfo& processor, int element_bytes, int lanes) {
  if (processor.is_arm()) return true;
  return lanes > 8 && !processor.has(element_bytes >= 4 ? "avx" : "avx512bw");
}

IrValue opaque_mask(IrWriter& ir, const IrValue& mask) {
  const IrValue wide = ir.cast("zext", bits_of(ir, mask), "i64");
  const IrValue hidden = ir.define(wide.type, text(R"(call i64 asm "", "=r,0"()", wide, ") nounwind readnone"));
  return ir.bitcast(ir.cast("trunc", hidden, text('i', mask.type.lanes)), mask.type);
}

void allocate_lanes(IrWriter& ir) { ir.statement(text("%lanes = alloca i64, i64 ", kMaxMaskedLanes, ", align 16")); }

IrValue load_by_lanes(IrWriter& ir, const IrType& type, const IrValue& pointer, const IrValue& mask, int name) {
  const auto load = [&](const IrValue& from) { return ir.define(type, text("load ", type, ", ", from, ", align 1")); };
  const IrValue bits = bits_of(ir, mask);
  branch(ir, bits, name);
  const IrValue slot = slot_for(ir, type);
  ir.statement(text("store ", type, " zeroinitializer, ", slot, ", align 16"));
  copy_lanes(ir, type.element, pointer, slot, bits, name);
  const IrValue part = load(slot);
  join_at(ir, "whole", name);
  const IrValue whole = load(pointer);
  join_at(ir, "moved", name);
  return ir.define(type,
                   text("phi ", type, " [", part.name, ", %copied", name, "], [", whole.name, ", %whole", name, ']'));
}

void store_by_lanes(IrWriter& ir, const IrValue& value, const IrValue& pointer, const IrValue& mask, int name) {
  const IrValue bits = bits_of(ir, mask);
  branch(ir, bits, name);
  const IrValue slot = slot_for(ir, value.type);
  ir.statement(text("store ", value, ", ", slot, ", align 16"));
  copy_lanes(ir, value.type.element, slot, pointer, bits, name);
  join_at(ir, "whole", name);
  ir.statement(text("store ", value, ", ", pointer, ", align 1"));
  join_at(ir, "moved", name);
}

}  // namespace fusile::cpu
