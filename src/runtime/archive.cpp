#include "runtime/archive.h"

#include <algorithm>
#include <numeric>

#include "runtime/gpu/blas.h"
#include "support/error.h"
#include "support/hash.h"

namespace fusile {
namespace {

constexpr int kProgramVersion = 2;

std::string first_line(int version) { return text("fusile-program ", version, '\n'); }

struct SavedVariant {
  Assumptions assumptions;
  KernelImage image;
};

struct SavedKernel {
  KernelSignature signature;
  std::vector<SavedVariant> variants;
};

/// Names every field of a struct, in order. One that is added to the struct and not here fails to compile.
#define FUSILE_FIELDS(Type, ...) \
  void transfer(Type& value) {   \
    auto& [__VA_ARGS__] = value; \
    (*this)(__VA_ARGS__);        \
  }

/// Writes values or reads them, so that one list of fields serves both.
class Archive {
 public:
  Archive() = default;
  Archive(std::string_view input, int version) : input_(input), version_(version) {}

  void operator()(auto&... values) { (transfer(values), ...); }

  std::string output;

 private:
  void transfer_bytes(char* bytes, size_t count) {
    if (!input_) return void(output.append(bytes, count));
    require(input_->copy(bytes, count) == count, "the program is cut short");
    input_->remove_prefix(count);
  }

  template <class Number>
  requires std::is_arithmetic_v<Number> || std::is_enum_v<Number>
  void transfer(Number& number) { transfer_bytes(reinterpret_cast<char*>(&number), sizeof(number)); }

  void transfer_length(auto& items) {
    size_t length = items.size();
    transfer(length);
    require(!input_ || length <= input_->size(), "the program is cut short");
    items.resize(length);
  }

  void transfer(std::string& bytes) {
    transfer_length(bytes);
    transfer_bytes(bytes.data(), bytes.size());
  }

  template <class Item>
  void transfer(std::vector<Item>& items) {
    transfer_length(items);
    for (Item& item : items) transfer(item);
  }

  template <class First, class Second>
  void transfer(std::pair<First, Second>& pair) {
    (*this)(pair.first, pair.second);
  }

  void transfer(Expr& value) {
    using enum Expr::Kind;
    Expr::Kind kind = value.kind();
    transfer(kind);
    if (kind == Constant || kind == Variable) {
      int id = value.constant() ? 0 : value.id();
      Range range = value.range();
      int64_t hint = value.hint();
      (*this)(id, range, hint);
      value = kind == Constant ? hint : Expr::size(id, range, hint);
      return;
    }
    Shape operands(value.operands().begin(), value.operands().end());
    transfer(operands);
    value = std::accumulate(operands.begin() + 1, operands.end(), operands.at(0), [&](const Expr& a, const Expr& b) {
      if (kind == Sum || kind == Product) return kind == Sum ? a + b : a * b;
      return (kind == FloorDiv ? floor_div : kind == Mod ? mod : kind == Min ? min : max)(a, b);
    });
  }

  void transfer(Numbers& numbers) {
    Shape expressions = numbers.expressions();
    transfer(expressions);
    numbers = Numbers(expressions);
  }

  void transfer(std::variant<ExecutionPlan::Launch, ExecutionPlan::Call>& work) {
    bool is_call = std::holds_alternative<ExecutionPlan::Call>(work);
    if (version_ >= 2) transfer(is_call);
    if (is_call && input_) work = ExecutionPlan::Call();
    std::visit([&](auto& each) { this->transfer(each); }, work);
  }

  void transfer(ExecutionPlan::Call& call) {
    auto& [name, callee, traits, operands, results] = call;
    const auto* product = dynamic_cast<const gpu::BlasProduct*>(callee.get());
    require(input_ || product != nullptr, "a program that calls ", name, " cannot be saved");
    gpu::BlasProduct::Form form = input_ ? gpu::BlasProduct::Form() : product->form();
    (*this)(name, form, operands, results);
    callee = std::make_shared<gpu::BlasProduct>(form);
    traits = callee->traits();
  }

  /// The schedule and the source are only for reports.
  void transfer(KernelImage& image) {
    auto& [device, modules, launches, scratch_bytes, schedule, source] = image;
    (*this)(device, modules, launches, scratch_bytes);
  }

  FUSILE_FIELDS(Device, kind, index)
  FUSILE_FIELDS(gpu::BlasProduct::Form, device, alpha, beta, allows_tf32)
  FUSILE_FIELDS(Range, least, most)
  FUSILE_FIELDS(RuntimeAssert, violation, message)
  FUSILE_FIELDS(KernelImage::Family, function, members, buffer_count, size_count, tasks, weight)
  FUSILE_FIELDS(KernelImage::Launch, families, module, buffers, local_bytes, grain, band, threads, words, interleaved,
                starts_early, early_buffers, shared_percent)
  FUSILE_FIELDS(Assumptions::Size, divisor, range)
  FUSILE_FIELDS(Assumptions, alignments, narrow_indices, sizes)
  FUSILE_FIELDS(KernelSignature::Size, range, shapes_a_reduction, shapes_a_tile)
  FUSILE_FIELDS(KernelSignature::Family, members, element_bytes, sizes, index_bounds)
  FUSILE_FIELDS(KernelSignature, families, wide_alignment, narrows_indices)
  FUSILE_FIELDS(SavedVariant, assumptions, image)
  FUSILE_FIELDS(SavedKernel, signature, variants)
  FUSILE_FIELDS(ExecutionPlan::Tensor, storage, dtype, numbers, whole)
  FUSILE_FIELDS(ExecutionPlan::Memory, source, device, elements, holder, used_by_kernels, written, viewed, is_constant,
                donor)
  FUSILE_FIELDS(ExecutionPlan::Launch, kernel, buffers, byte_offsets, sizes, name)
  FUSILE_FIELDS(ExecutionPlan::Step, work, allocates, frees, asserts, probes, recycled)
  FUSILE_FIELDS(ExecutionPlan, storages, inputs, asserts, mutated_inputs, read_inputs, steps, allocates_last, outputs)

  std::optional<std::string_view> input_;
  int version_ = kProgramVersion;
};

}  // namespace

std::string write_program(const Program& program) {
  Archive archive;
  ExecutionPlan plan = program.plan;
  archive(plan);
  std::vector<SavedKernel> kernels;
  for (const Variants& kernel : program.kernels) {
    kernels.push_back({kernel.signature()});
    for (const Variant* variant : kernel.all())
      kernels.back().variants.push_back({variant->assumptions, variant->kernel->image()});
  }
  archive(kernels);
  return text(first_line(kProgramVersion), fingerprint(archive.output), archive.output);
}

Program read_program(std::string_view bytes, const std::function<std::unique_ptr<Kernel>(KernelImage)>& load) {
  int version = kProgramVersion;
  while (version > 0 && !bytes.starts_with(first_line(version))) --version;
  require(version > 0, "its kernels are no program that this Fusile reads");
  bytes.remove_prefix(first_line(version).size());
  const std::string_view checksum = bytes.substr(0, kFingerprintLength);
  bytes.remove_prefix(checksum.size());
  require(checksum == fingerprint(bytes), "the program is damaged");
  Program program{ExecutionPlan()};
  std::vector<SavedKernel> kernels;
  Archive{bytes, version}(program.plan, kernels);
  for (auto& [signature, saved] : kernels) {
    std::vector<Variant> variants;
    for (auto& [assumptions, image] : saved) variants.push_back({assumptions, {}, load(std::move(image))});
    program.kernels.emplace_back(std::move(signature), std::move(variants));
  }
  return program;
}

}  // namespace fusile
