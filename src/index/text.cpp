#include <string>
#include <string_view>

#include "index/polynomial.h"
#include "support/text.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;

std::string polynomial_text(const Polynomial& polynomial) {
  std::string result;
  for (const Monomial& monomial : polynomial) {
    const bool negative = monomial.coefficient < 0;
    const std::string magnitude = to_text(monomial.coefficient).substr(negative ? 1 : 0);
    if (!result.empty()) result += negative ? " - " : " + ";
    if (result.empty() && negative) result += "-";
    if (monomial.is_constant()) return result + magnitude;
    result += (magnitude == "1" ? "" : magnitude + "*") + join(monomial.atoms(), "*");
  }
  return result;
}

std::string division_text(const Expr& value, std::string_view sign) {
  const auto operand = [](const Expr& part) {
    return part.kind() == Kind::Sum || part.kind() == Kind::Product ? text("(", part, ")") : to_text(part);
  };
  return text("(", operand(value.operands()[0]), sign, operand(value.operands()[1]), ")");
}

}  // namespace

std::string to_text(const Expr& value) {
  switch (value.kind()) {
    case Kind::Constant:
      return to_text(value.hint());
    case Kind::Variable:
      return text(std::string_view("sdaxrl")[static_cast<size_t>(value.role())], value.id());
    case Kind::FloorDiv:
      return division_text(value, " // ");
    case Kind::Mod:
      return division_text(value, " % ");
    case Kind::Min:
      return text("min(", join(value.operands()), ")");
    case Kind::Max:
      return text("max(", join(value.operands()), ")");
    default:
      return polynomial_text(expand(value));
  }
}

}  // namespace fusile
