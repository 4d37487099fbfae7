#include "graph/text/scanner.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "support/error.h"

namespace fusile {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_in_word(char letter) { return is_digit(letter) || (letter >= 'a' && letter <= 'z') || letter == '_'; }

size_t word_length(std::string_view rest) { return std::ranges::find_if_not(rest, is_in_word) - rest.begin(); }

void limit_parts(size_t parts) {
  require(parts <= kMaxExprParts, "the expression has more than ", kMaxExprParts, " parts");
}

/// In halves, since each addition copies its operands' terms.
Expr total_of(std::span<const Expr> terms) {
  const size_t half = terms.size() / 2;
  return half == 0 ? terms[0] : total_of(terms.first(half)) + total_of(terms.subspan(half));
}

}  // namespace

std::string_view Scanner::rest() {
  next_ = std::min(source_.find_first_not_of(" \t\r", next_), source_.size());
  if (source_.substr(next_).starts_with('#')) next_ = std::min(source_.find('\n', next_), source_.size());
  token_ = next_;
  return source_.substr(next_);
}

bool Scanner::start_line() {
  while (rest().starts_with('\n')) ++next_;
  statement_ = next_;
  return next_ < source_.size();
}

bool Scanner::at_end_of_line() { return rest().empty() || rest().starts_with('\n'); }

std::string Scanner::position_of(size_t offset) const {
  const std::string_view before = source_.substr(0, offset);
  return text(std::ranges::count(before, '\n') + 1, ':', offset - (before.rfind('\n') + 1) + 1);
}

void Scanner::fail(const std::string& expected) const {
  constexpr size_t kShown = 20;
  std::string_view found = source_.substr(token_, kShown);
  found = found.substr(
      0, std::ranges::find_if(found, [](char letter) { return letter <= ' ' || letter > '~'; }) - found.begin());
  const bool is_at_end = token_ == source_.size() || source_[token_] == '\n';
  throw Error(text("expected ", expected, ", but found ",
                   is_at_end       ? "the end of the line"
                   : found.empty() ? "a character that is not ASCII text"
                                   : text('\'', found, '\'')));
}

bool Scanner::accept(std::string_view token) {
  const std::string_view ahead = rest();
  if (!ahead.starts_with(token) || (is_in_word(token.back()) && word_length(ahead.substr(token.size())) > 0))
    return false;
  next_ += token.size();
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) fail(text('\'', token, '\''));
}

std::string_view Scanner::word() {
  const std::string_view found = rest().substr(0, word_length(rest()));
  if (found.empty()) fail("a word");
  next_ += found.size();
  return found;
}

int64_t Scanner::integer() {
  int64_t value = 0;
  const auto [end, failure] = std::from_chars(rest().begin(), source_.end(), value);
  if (failure != std::errc() || word_length({end, source_.end()}) > 0) fail("an integer of at most 64 bits");
  next_ = end - source_.begin();
  return value;
}

int Scanner::natural(int most) {
  const int64_t value = integer();
  if (value < 0 || value > most) fail(text("a number from 0 to ", most));
  return static_cast<int>(value);
}

double Scanner::real() {
  double value = 0;
  const auto [end, failure] = std::from_chars(rest().begin(), source_.end(), value);
  if (failure != std::errc()) fail("a number");
  next_ = end - source_.begin();
  return value;
}

std::string Scanner::string() {
  expect("\"");
  std::string result;
  for (; next_ < source_.size() && source_[next_] != '"'; ++next_) {
    if (source_[next_] == '\\' && next_ + 1 < source_.size()) ++next_;
    if (static_cast<unsigned char>(source_[next_]) < ' ') break;
    result += source_[next_];
  }
  token_ = next_;
  if (!source_.substr(next_).starts_with('"')) fail("a closing quote");
  ++next_;
  return result;
}

Expr Scanner::sum(const Shape& dims, int depth) {
  if (depth == 0) atoms_ = 0;
  if (depth > kMaxNesting) throw Error(text("the expression is nested more than ", kMaxNesting, " deep"));
  Shape terms{product(dims, depth)};
  for (bool adds = false; (adds = accept("+")) || accept("-");)
    terms.push_back(adds ? product(dims, depth) : -product(dims, depth));
  return total_of(terms);
}

Expr Scanner::product(const Shape& dims, int depth) {
  Expr total = factor(dims, depth);
  while (true) {
    const bool multiplies = accept("*");
    const bool divides = !multiplies && accept("//");
    // An operand such as %3 follows some expressions.
    if (!multiplies && !divides && !(rest().starts_with("% ") && accept("%"))) return total;
    const Expr other = factor(dims, depth);
    // Products of sums are multiplied out, so a short text can stand for a huge expression.
    if (multiplies) limit_parts(static_cast<size_t>(total.parts()) * other.parts());
    if (!multiplies && other.range().max <= 0) throw Error("a divisor must be positive");
    total = multiplies ? total * other : divides ? floor_div(total, other) : mod(total, other);
  }
}

/// A sign binds tighter than a division, as in Python.
Expr Scanner::factor(const Shape& dims, int depth) {
  // The least int64 has no positive twin, so a number keeps its own sign.
  const bool is_negated = rest().starts_with('-') && (rest().size() == 1 || !is_digit(rest()[1])) && accept("-");
  return is_negated ? -atom(dims, depth) : atom(dims, depth);
}

Expr Scanner::atom(const Shape& dims, int depth) {
  limit_parts(++atoms_);
  if (accept("(")) {
    Expr inner = sum(dims, depth + 1);
    expect(")");
    return inner;
  }
  if (const bool is_least = accept("min"); is_least || accept("max")) {
    expect("(");
    const Expr left = sum(dims, depth + 1);
    expect(",");
    const Expr right = sum(dims, depth + 1);
    expect(")");
    return is_least ? min(left, right) : max(left, right);
  }
  const std::string_view ahead = rest();
  if (ahead.size() < 2 || !is_digit(ahead[1]) || (ahead[0] != 's' && ahead[0] != 'd')) return integer();

  const size_t start = next_++;
  const int64_t id = integer();
  token_ = start;
  if (ahead[0] == 'd') {
    if (id >= std::ssize(dims))
      fail(dims.empty() ? "an expression of sizes alone" : text("a dimension below d", dims.size()));
    return Expr::variable(Role::Dim, static_cast<int>(id), dims[id]);
  }
  if (!std::in_range<int>(id) || !sizes.contains(static_cast<int>(id))) fail("a size that has been declared");
  return sizes.at(static_cast<int>(id));
}

}  // namespace fusile
