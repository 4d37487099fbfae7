#pragma once

#include <functional>
#include <map>
#include <string>

#include "index/shape.h"

namespace fusile {

/// Reads the words, numbers and expressions of the text form. Each method skips blanks and comments first, never past
/// the end of the line, and throws Error if what it wants is not there.
class Scanner {
 public:
  static constexpr int kMaxNesting = 64;

  explicit Scanner(std::string_view source) : source_(source) {}

  /// Moves to the next line that holds anything. False at the end of the text.
  bool start_line();
  bool at_end_of_line();
  /// "line:column" of what was looked at last, or of where the statement began.
  std::string position() const { return position_of(token_); }
  void blame_statement() { token_ = statement_; }

  /// Takes a whole word, or some punctuation, if that comes next.
  bool accept(std::string_view token);
  void expect(std::string_view token);
  std::string_view word();
  int64_t integer();
  /// An integer from 0 to `most`.
  int natural(int most);
  double real();
  std::string string();

  /// `[item, ...]`, of up to `most`.
  template <class Item>
  std::vector<Item> list(size_t most, const std::function<Item()>& item) {
    std::vector<Item> items;
    expect("[");
    while (!accept("]")) {
      if (!items.empty() && !accept(",")) fail("',' or ']'");
      if (items.size() == most) fail("']', since the list is at its limit of " + std::to_string(most));
      items.push_back(item());
    }
    return items;
  }

  /// Of the declared `sizes`, and of the positions d0, d1, ... within `dims`.
  Expr expression(const Shape& dims = {}) { return sum(dims, 0); }
  std::map<int, Expr> sizes;

  [[noreturn]] void fail(const std::string& expected) const;

 private:
  std::string_view rest();
  std::string position_of(size_t offset) const;
  Expr sum(const Shape& dims, int depth);
  Expr product(const Shape& dims, int depth);
  Expr factor(const Shape& dims, int depth);
  Expr atom(const Shape& dims, int depth);

  std::string_view source_;
  size_t next_ = 0;
  size_t token_ = 0;
  size_t statement_ = 0;
  size_t atoms_ = 0;  ///< in the current expression
};

}  // namespace fusile
