#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "backend/cpu/llvm/jit.h"
#include "backend/cpu/llvm/printer.h"
#include "backend/cpu/schedules/lowering.h"

namespace fusile::cpu {

/// Lowered as machine code.
class Executable {
 public:
  struct Function {
    EntryPoint entry;
    Expr tasks;
    Expr points;
  };

  Executable(std::span<const Launch> launches, const CpuInfo& processor);

  const std::vector<Function>& functions() const { return functions_; }
  /// The most that any of the functions needs.
  int64_t workspace_bytes() const { return workspace_bytes_; }
  const std::string& source() const { return source_; }

 private:
  std::string source_;
  MachineCode code_;
  std::vector<Function> functions_;
  int64_t workspace_bytes_ = 0;
};

/// Where one of `shares` nearly equal runs of tasks starts. A task may write as little as one element, so long runs
/// start on cache lines of such elements.
int64_t first_task_of(int64_t share, int64_t shares, int64_t tasks);

/// What one thread does of a launch: the shares from `begin` up to `end`, out of `shares`.
struct Share {
  int64_t begin;
  int64_t end;
  int64_t shares;
  std::byte* workspace;
  FaultDetails details = {};

  Fault run(EntryPoint entry, void* const* buffers, const int64_t* sizes, int64_t first_task, int64_t end_task) {
    return static_cast<Fault>(entry(buffers, sizes, first_task, end_task, workspace, details.data()));
  }
};

/// Throws the error that eager does.
void raise(Fault fault, const FaultDetails& details);

/// Calls `work(share)` on up to `most_shares` threads, and raises the fault that any of them returns.
void share_out(int64_t most_shares, int64_t workspace_bytes, Launcher& launcher, const auto& work) {
  const int64_t shares = most_shares > 1 ? std::min<int64_t>(most_shares, launcher.thread_count()) : 1;
  auto* workspace =
      static_cast<std::byte*>(workspace_bytes > 0 ? launcher.scratch({}, shares * workspace_bytes) : nullptr);
  std::atomic<Fault> first_fault = Fault::None;
  FaultDetails details{};
  const auto run = [&](int64_t begin, int64_t end) {
    Share share{begin, end, shares, workspace + begin * workspace_bytes};
    const Fault fault = work(share);
    if (Fault none = Fault::None; fault != none && first_fault.compare_exchange_strong(none, fault))
      details = share.details;
  };
  shares > 1 ? launcher.parallel_for(shares, std::ref(run)) : run(0, 1);
  raise(first_fault, details);
}

}  // namespace fusile::cpu
