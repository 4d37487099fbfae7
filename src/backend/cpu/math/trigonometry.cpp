#include "backend/cpu/math/elementary.h"

namespace fusile::cpu {
namespace {

using std::numbers::inv_pi;
using std::numbers::pi;

/// a - n * pi, with pi in three parts so that the difference keeps its precision.
Number less_multiple_of_pi(Number a, Number n) {
  if (a.is_wide()) return fma(n, 0x1.f1976b7ed8fbcp-109, fma(n, -0x1.1a62633145c07p-53, fma(n, -pi, a)));
  return fma(n, 0x1.ee59dap-49, fma(n, 0x1.777a5cp-24, fma(n, -0x1.921fb6p+1, a)));
}

/// x + x^3 * p(x^2).
Number odd_series(Number x, Number square, std::initializer_list<double> narrow, std::initializer_list<double> wide) {
  return fma(x * square, polynomial(square, narrow, wide), x);
}

/// For |r| <= pi / 2.
Number small_sin(Number r) {
  const Number sine =
      odd_series(r, r * r, {-0.166666582, 0.00833303202, -0.000198069683, 2.59974172e-06},
                 {-0.16666666666666666, 0.008333333333333194, -0.00019841269841209142, 2.7557319211122617e-06,
                  -2.505210687137793e-08, 1.605893963123381e-10, -7.642989483756964e-13, 2.721153306658121e-15});
  return at_most(at_least(sine, -1), 1);
}

/// The sign bit if rounder + n holds an odd n.
Number sign_if_odd(Number rounded) { return rounded.bits() << rounded.either(31, 63); }

/// `result`, except in the rare lanes that are too large for `less_multiple_of_pi`. Float32 ones are done again in
/// float64, and float64 ones by the C library.
Number with_huge_angles(ScalarOp op, Number x, Number result) {
  const Number huge = abs(x) > x.either(0x1p18, 0x1p40);
  return unless_any(huge, result, [&] {
    if (!x.is_wide()) return select(huge, x.cast(DType::Float64).apply(op).cast(DType::Float32), result);
    return select(huge, Number{x.code, x.code->append({ins::Apply{op}, x.code->type(x.reg), {x.reg}})}, result);
  });
}

/// asin(|x|) is `angle` up to 1/2, and pi / 2 - 2 * `angle` from there on.
struct Arcsine {
  Number is_steep;
  Number angle;
};

Arcsine arcsine_of(Number x) {
  const Number a = abs(x);
  const Number is_steep = a > 0.5;
  const Number square = select(is_steep, fma(a, -0.5, 0.5), a * a);
  return {is_steep, odd_series(select(is_steep, sqrt(square), a), square,
                               {0.166667524, 0.0749529856, 0.0454703313, 0.0241794812, 0.0421666712},
                               {0.1666666666666541, 0.07500000000336864, 0.04464285682839437, 0.030381959136217464,
                                0.022371758030353857, 0.01735970552541664, 0.013885224327795227, 0.012169303579530485,
                                0.006527513136637, 0.01952966990752081, -0.01622663106708383, 0.03191399416898344})};
}

/// The arctangent of `t`, which lies in [0, 1], or of its reciprocal.
Number first_quadrant(Number t, Number is_reciprocal) {
  const Number angle = odd_series(
      t, t * t,
      {-0.333331528, 0.199937745, -0.142110682, 0.106660509, -0.0755230019, 0.0432127095, -0.0163683471, 0.00292077211},
      {-0.3333333333333186, 0.1999999999975525, -0.1428571427134627, 0.11111110679039524, -0.0909090123980132,
       0.07692212974516699, -0.0666586066954448, 0.0587730932202972, -0.052392388546723526, 0.046739663661943466,
       -0.04092674984377735, 0.03406843132140702, -0.025827600583134738, 0.01697882808441911, -0.009185142283496567,
       0.0038562850950166518, -0.00116418438582903, 0.00022304736557952976, -2.026110112889113e-05});
  return select(t.equals(1), pi / 4, select(is_reciprocal, t.like(pi / 2) - angle, angle));
}

}  // namespace

Number sin(Number x) {
  const Number rounded = fma(abs(x), inv_pi, x.rounder());
  const Number sine = small_sin(less_multiple_of_pi(abs(x), rounded - x.rounder()));
  return with_huge_angles(ScalarOp::Sin, x, flip_sign(sine, sign_bit(x) ^ sign_if_odd(rounded)));
}

/// cos(x) = (-1)^k * sin(x - (k - 1/2) * pi).
Number cos(Number x) {
  const Number rounded = fma(abs(x), inv_pi, 0.5) + x.rounder();
  const Number sine = small_sin(less_multiple_of_pi(abs(x), rounded - x.rounder() - 0.5));
  // Small angles give exactly 1, which the polynomial may miss by a rounding.
  const Number cosine = select(abs(x) < x.either(0x1p-12, 0x1p-27), 1, flip_sign(sine, sign_if_odd(rounded)));
  return with_huge_angles(ScalarOp::Cos, x, cosine);
}

/// tan(r + pi / 2) = -1 / tan(r), for |r| <= pi / 4.
Number tan(Number x) {
  const Number rounded = fma(abs(x), 2 * inv_pi, x.rounder());
  const Number r = less_multiple_of_pi(abs(x), (rounded - x.rounder()) * 0.5);
  const Number tangent = odd_series(
      r, r * r, {0.333331145, 0.133399074, 0.0533188623, 0.0247617887, 0.00258577343, 0.00970248006},
      {0.33333333333332427, 0.13333333333462286, 0.05396825390423152, 0.02186949013876989, 0.008863211812487252,
       0.003592354425961806, 0.001454366760276304, 0.0005966874056931794, 0.0002176601920398283, 0.0001461219280881934,
       -3.974395668914373e-05, 0.00010157929383589607, -5.13446661888232e-05, 2.240037912080521e-05});
  const Number turned = select(sign_if_odd(rounded) < 0, x.like(-1) / tangent, tangent);
  return with_huge_angles(ScalarOp::Tan, x, flip_sign(turned, sign_bit(x)));
}

Number asin(Number x) {
  const auto [is_steep, angle] = arcsine_of(x);
  return flip_sign(select(is_steep, fma(angle, -2, pi / 2), angle), sign_bit(x));
}

Number acos(Number x) {
  const auto [is_steep, angle] = arcsine_of(x);
  const Number signed_angle = flip_sign(angle, sign_bit(x));
  return select(is_steep, fma(signed_angle, 2, select(x < 0, pi, x.like(0))), x.like(pi / 2) - signed_angle);
}

Number atan(Number x) {
  const Number a = abs(x);
  return flip_sign(first_quadrant(select(a > 1, x.like(1) / a, a), a > 1), sign_bit(x));
}

Number atan2(Number y, Number x) {
  const Number is_steep = abs(y) > abs(x);
  const Number ratio = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x));
  // Two zeros and two infinities have no ratio.
  const Number tangent = select(abs(x).equals(abs(y)), select(x.equals(0), 0, x.like(1)), ratio);
  const Number angle = first_quadrant(tangent, is_steep);
  return flip_sign(select(x.bits() < 0, x.like(pi) - angle, angle), sign_bit(y));
}

}  // namespace fusile::cpu
