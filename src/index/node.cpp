#include "index/node.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <tuple>
#include <utility>

#include "index/polynomial.h"
#include "support/error.h"
#include "support/fork.h"
#include "support/hash.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;

/// The live nodes whose hashes fall to this shard. A node leaves it as it dies.
struct Shard {
  struct Entry {
    const ExprNode* node;
    std::weak_ptr<const ExprNode> owner;
  };
  ForkSafeMutex mutex;
  std::unordered_multimap<uint64_t, Entry> entries;
};

Shard& shard_of(uint64_t hash) {
  // Never destroyed, since expressions in static storage may outlive it.
  static auto& shards = *new std::array<Shard, 32>;
  return shards[hash % shards.size()];
}

uint64_t hash_of(const ExprIdentity& identity) {
  auto hash = static_cast<uint64_t>(identity.kind);
  for (const Expr& operand : identity.operands) hash = mix(hash, operand.hash());
  if (identity.kind != Kind::Variable) return hash;
  hash = mix(mix(mix(hash, role_bit(identity.role)), identity.id), identity.extent.hash());
  return mix(mix(mix(hash, identity.size_range.min), identity.size_range.max), identity.size_hint);
}

int64_t hint_of(const Expr& value) {
  const ExprNode* node = ExprNode::of(value);
  return node ? node->hint : value.hint();
}

void derive_variable(ExprNode& node) {
  node.roles = node.roles_with_extents = role_bit(node.role);
  if (node.role == Role::Size) {
    node.range = node.size_range;
    node.hint = node.size_hint;
    node.sample = std::clamp<int64_t>(101 + 2 * int64_t{node.id}, node.range.min, node.range.max);
    return;
  }
  node.range = {0, std::max<int64_t>(fold(Kind::Sum, node.extent.range(), Range{-1, -1}).max, 0)};
  node.sample = fold(Kind::Sum, sample_of(node.extent), -1);
  node.depth = 2;
  if (const ExprNode* extent = ExprNode::of(node.extent)) {
    node.depth += extent->depth;
    node.roles_with_extents |= extent->roles_with_extents;
  }
}

void derive_operation(ExprNode& node) {
  int64_t parts = 0;
  for (const Expr& operand : node.operands) parts += operand.parts();
  limit_parts(parts);
  node.parts = static_cast<int>(parts);
  node.range = node.operands[0].range();
  node.hint = hint_of(node.operands[0]);
  node.sample = sample_of(node.operands[0]);
  for (const Expr& operand : std::span(node.operands).subspan(1)) {
    node.range = fold(node.kind, node.range, operand.range());
    node.hint = fold(node.kind, node.hint, hint_of(operand));
    node.sample = fold(node.kind, node.sample, sample_of(operand));
  }
  for (const Expr& operand : node.operands) {
    if (const ExprNode* inner = ExprNode::of(operand)) {
      node.depth = std::max(node.depth, inner->depth + 1);
      node.roles |= inner->roles;
      node.roles_with_extents |= inner->roles_with_extents;
    }
  }
}

}  // namespace

ExprNode::ExprNode(ExprIdentity identity, uint64_t identity_hash, Expr companion)
    : ExprIdentity(std::move(identity)), companion(std::move(companion)), hash(identity_hash) {
  if (kind == Kind::Variable) {
    derive_variable(*this);
  } else {
    derive_operation(*this);
  }
}

ExprNode::~ExprNode() {
  Shard& shard = shard_of(hash);
  const std::lock_guard lock(shard.mutex);
  const auto [first, last] = shard.entries.equal_range(hash);
  const auto own = std::find_if(first, last, [&](const auto& entry) { return entry.second.node == this; });
  if (own != last) shard.entries.erase(own);
}

Expr ExprNode::intern(ExprIdentity identity, Expr companion) {
  const uint64_t hash = hash_of(identity);
  Shard& shard = shard_of(hash);
  Expr result;  // outlives the lock, which a dying node takes
  const std::lock_guard lock(shard.mutex);
  for (auto [entry, last] = shard.entries.equal_range(hash); entry != last; ++entry) {
    if (identity != static_cast<const ExprIdentity&>(*entry->second.node)) continue;
    // A node that has lost its last owner is waiting for the lock, and is passed over.
    result.node_ = entry->second.owner.lock();
    if (result.node_) return result;
  }
  result.node_ = std::make_shared<const ExprNode>(std::move(identity), hash, std::move(companion));
  shard.entries.emplace(hash, Shard::Entry{result.node_.get(), result.node_});
  return result;
}

void limit_parts(int64_t parts) {
  if (parts > kMaxExprParts)
    throw OverflowError(text("a size or an index has over ", kMaxExprParts, " parts when it is multiplied out"));
}

int64_t sample_of(const Expr& value) {
  const ExprNode* node = ExprNode::of(value);
  return node ? node->sample : value.hint();
}

std::strong_ordering compare(const Expr& left, const Expr& right) {
  const ExprNode* a = ExprNode::of(left);
  const ExprNode* b = ExprNode::of(right);
  if (!a && !b) return left.hint() <=> right.hint();
  if (a == b) return std::strong_ordering::equal;
  if (!a || !b) return !a <=> !b;
  const auto head = [](const ExprNode* node) {
    return std::tie(node->kind, node->role, node->id, node->size_range.min, node->size_range.max, node->size_hint);
  };
  if (head(a) != head(b)) return head(a) <=> head(b);
  if (a->kind == Kind::Variable) return compare(a->extent, b->extent);
  return std::lexicographical_compare_three_way(a->operands.begin(), a->operands.end(), b->operands.begin(),
                                                b->operands.end(), compare);
}

Expr Expr::size(int id, Range range, int64_t hint) {
  FUSILE_CHECK(range.min <= range.max, "size ", id);
  return ExprNode::intern({.kind = Kind::Variable, .id = id, .size_range = range, .size_hint = hint});
}

Expr Expr::variable(Role role, int id, const Expr& extent) {
  FUSILE_CHECK(role != Role::Size);
  if (extent == 1) return 0;
  return ExprNode::intern({.kind = Kind::Variable, .role = role, .id = id, .extent = extent});
}

Expr::Kind Expr::kind() const { return node_ ? node_->kind : Kind::Constant; }

std::span<const Expr> Expr::operands() const { return node_ ? node_->operands : std::span<const Expr>(); }

Role Expr::role() const {
  FUSILE_CHECK(kind() == Kind::Variable, *this);
  return node_->role;
}

int Expr::id() const {
  FUSILE_CHECK(kind() == Kind::Variable, *this);
  return node_->id;
}

const Expr& Expr::extent() const {
  FUSILE_CHECK(role() != Role::Size, *this);
  return node_->extent;
}

Range Expr::range() const { return node_ ? node_->range : Range{constant_, constant_}; }

int64_t Expr::hint() const {
  if (!node_) return constant_;
  FUSILE_CHECK(node_->roles == role_bit(Role::Size), *this);
  return node_->hint;
}

int Expr::parts() const { return node_ ? node_->parts : 1; }

uint64_t Expr::hash() const { return node_ ? node_->hash : mix(0, constant_); }

bool Expr::mentions(Role role) const { return node_ && (node_->roles & role_bit(role)) != 0; }

}  // namespace fusile
