#pragma once

#include "fuse/plan/plan.h"
#include "runtime/execution_plan.h"

namespace fusile {

/// Decides where each storage comes from, and before and after which step.
ExecutionPlan plan_execution(const Plan& plan);

/// Those decisions, for people to read.
std::string to_text(const ExecutionPlan& plan);

}  // namespace fusile
