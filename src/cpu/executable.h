#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "cpu/jit.h"
#include "cpu/lowering.h"
#include "cpu/printer.h"

namespace fusile::cpu {

/// Launches as machine code.
class Executable {
 public:
  struct Function {
    EntryPoint entry;
    Expr tasks;
    Expr points;
  };

  Executable(std::span<const Launch> launches, const Processor& processor);

  const std::vector<Function>& functions() const { return functions_; }
  const std::string& source() const { return source_; }

 private:
  std::string source_;
  MachineCode code_;
  std::vector<Function> functions_;
};

/// Where one of `shares` nearly equal runs of tasks starts. A task may write as little as one element, so long runs
/// start on cache lines of such elements.
int64_t first_task_of(int64_t share, int64_t shares, int64_t tasks);

/// Throws the error that eager does.
void raise(Fault fault);

/// Calls `work(begin, end, shares)` on up to `most_shares` threads, with parts of [0, shares), and raises the fault
/// that any of them returns.
void share_out(int64_t most_shares, Launcher& launcher, const auto& work) {
  const int64_t shares = most_shares > 1 ? std::min<int64_t>(most_shares, launcher.thread_count()) : 1;
  if (shares <= 1) return raise(work(0, 1, 1));
  std::atomic<Fault> any_fault = Fault::None;
  const auto run = [&](int64_t begin, int64_t end) {
    const Fault fault = work(begin, end, shares);
    if (fault != Fault::None) any_fault = fault;
  };
  launcher.parallel_for(shares, std::ref(run));
  raise(any_fault);
}

}  // namespace fusile::cpu
