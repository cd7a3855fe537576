// What every kernel can use, part two: functions of a double. docs/maths.md lists their error bounds.
//
// The exponentials and logarithms are our own and vectorise. The others call the system's libm.

#define SW_PI 0x1.921fb54442d18p1
#define SW_LOG2_E 0x1.71547652b82fep0
#define SW_LN2_HIGH 0x1.62e42fefa39efp-1
#define SW_LN2_LOW 0x1.abc9e3b39803fp-56

// Doubles near this one are 1 apart. Adding it rounds to an integer, and leaves that integer in the low bits.
#define SW_ROUNDER_F64 0x1.8p52

// Clamps that let a NaN through.
SW_INLINE double sw_at_least_f64(double x, double bound) { return bound > x ? bound : x; }
SW_INLINE double sw_at_most_f64(double x, double bound) { return bound < x ? bound : x; }

// ---- Exponentials

// 2^n, given n + SW_ROUNDER_F64, for n in [-1022, 1023]. It is 0 for n = -1023.
SW_INLINE double sw_power_of_two_f64(double rounded) { return sw_from_bits_f64((sw_bits_f64(rounded) + 1023) << 52); }

// e^x = 2^n (1 + excess), where n = round(x / ln 2) is held as n + SW_ROUNDER_F64.
typedef struct { double rounded, excess; } sw_exponential_f64;

// With r = x - n ln 2, the excess is e^r - 1 = r + r^2 p(r). p interpolates at the 11 Chebyshev nodes of
// |r| <= ln 2 / 2, and is off by at most 1.5e-18 before its coefficients are rounded.
SW_INLINE sw_exponential_f64 sw_split_exponential_f64(double x) {
    double rounded = sw_fma_f64(x, SW_LOG2_E, SW_ROUNDER_F64);
    double n = rounded - SW_ROUNDER_F64;
    double r = sw_fma_f64(n, -SW_LN2_LOW, sw_fma_f64(n, -SW_LN2_HIGH, x));
    double p = 2.09147553258932e-09;
    p = sw_fma_f64(p, r, 2.5105312729622103e-08);
    p = sw_fma_f64(p, r, 2.755727347871858e-07);
    p = sw_fma_f64(p, r, 2.755725517000089e-06);
    p = sw_fma_f64(p, r, 2.480158732567746e-05);
    p = sw_fma_f64(p, r, 0.0001984126987500228);
    p = sw_fma_f64(p, r, 0.0013888888888883711);
    p = sw_fma_f64(p, r, 0.008333333333326084);
    p = sw_fma_f64(p, r, 0.04166666666666667);
    p = sw_fma_f64(p, r, 0.1666666666666667);
    p = sw_fma_f64(p, r, 0.5);
    return (sw_exponential_f64){rounded, sw_fma_f64(p, r * r, r)};
}

// 2^n is applied in two halves, so that overflow and subnormal results need no cases of their own.
SW_INLINE double sw_exp_f64(double x) {
    sw_exponential_f64 e = sw_split_exponential_f64(sw_at_most_f64(sw_at_least_f64(x, -1418), 710));
    double half = sw_fma_f64(e.rounded - SW_ROUNDER_F64, 0.5, SW_ROUNDER_F64);
    double scale = sw_power_of_two_f64(half);
    return sw_fma_f64(e.excess, scale, scale) * sw_power_of_two_f64(e.rounded - (half - SW_ROUNDER_F64));
}

// 2^n excess + (2^n - 1), computed at half size because 2^n itself may overflow.
SW_INLINE double sw_expm1_f64(double x) {
    sw_exponential_f64 e = sw_split_exponential_f64(sw_at_most_f64(sw_at_least_f64(x, -40), 710));
    double half_scale = sw_power_of_two_f64(e.rounded - 1);
    double result = 2 * sw_fma_f64(half_scale, e.excess, half_scale - 0.5);
    return sw_abs_f64(x) < 0x1p-54 ? x : result;
}

// (1 - e^-2|x|) / (1 + e^-2|x|). The 1 is combined with 2^n before the excess is, so nothing cancels near zero.
SW_INLINE double sw_tanh_f64(double x) {
    sw_exponential_f64 e = sw_split_exponential_f64(-2 * sw_at_most_f64(sw_abs_f64(x), 20));
    double scale = sw_power_of_two_f64(e.rounded);
    return sw_copysign_f64(sw_fma_f64(-scale, e.excess, 1 - scale) / sw_fma_f64(scale, e.excess, 1 + scale), x);
}

SW_INLINE double sw_sigmoid_f64(double x) {
    double small = sw_exp_f64(-sw_abs_f64(x));
    return (x < 0 ? small : 1) / (1 + small);
}

// ---- Logarithms

// x = 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). With s = f / (2 + f), ln(1 + f) = 2 atanh(s) =
// 2s + s^3 p(s^2), and 2s = f - s f. p interpolates at the 7 Chebyshev nodes of [0, 0.02944] and is off by at most
// 3.1e-16, which is 5e-18 of the result.
SW_INLINE double sw_log_f64(double x) {
    uint64_t bits = sw_bits_f64(x < 0x1p-1022 ? x * 0x1p52 : x);
    uint64_t exponent_field = (bits + (sw_bits_f64(1) - sw_bits_f64(0.7071067811865476))) >> 52;
    double f = sw_from_bits_f64(bits - ((exponent_field - 1023) << 52)) - 1;
    // AVX2 cannot convert a 64-bit integer, so it is placed in the low bits of a double instead.
    double bias = x < 0x1p-1022 ? 1023 + 52 : 1023;
    double k = sw_from_bits_f64(sw_bits_f64(0x1p52) | exponent_field) - (0x1p52 + bias);
    double s = f / (2 + f), square = s * s;
    double p = 0.14616576421644387;
    p = sw_fma_f64(p, square, 0.15331711346672997);
    p = sw_fma_f64(p, square, 0.18182889433757515);
    p = sw_fma_f64(p, square, 0.22222211130560726);
    p = sw_fma_f64(p, square, 0.28571428626001427);
    p = sw_fma_f64(p, square, 0.3999999999989945);
    p = sw_fma_f64(p, square, 0.666666666666667);
    double result = sw_fma_f64(k, SW_LN2_HIGH, f + sw_fma_f64(s, sw_fma_f64(p, square, -f), k * SW_LN2_LOW));
    result = x < __builtin_inf() ? result : x;
    result = x == 0 ? -__builtin_inf() : result;
    return x < 0 ? __builtin_nan("") : result;
}

// Rounding u = 1 + x loses x - (u - 1), and the logarithm's slope there is 1 / u.
SW_INLINE double sw_log1p_f64(double x) {
    double u = 1 + x;
    double correction = (x - (u - 1)) / u;
    return sw_copysign_f64(sw_log_f64(u) + (correction == correction ? correction : 0), x);
}

// ---- From libm

SW_INLINE double sw_exp2_f64(double x) { return __builtin_exp2(x); }
SW_INLINE double sw_log2_f64(double x) { return __builtin_log2(x); }
SW_INLINE double sw_log10_f64(double x) { return __builtin_log10(x); }
SW_INLINE double sw_pow_f64(double x, double y) { return __builtin_pow(x, y); }
SW_INLINE double sw_erf_f64(double x) { return __builtin_erf(x); }
SW_INLINE double sw_erfc_f64(double x) { return __builtin_erfc(x); }
SW_INLINE double sw_lgamma_f64(double x) { return __builtin_lgamma(x); }
SW_INLINE double sw_sin_f64(double x) { return __builtin_sin(x); }
SW_INLINE double sw_cos_f64(double x) { return __builtin_cos(x); }
SW_INLINE double sw_tan_f64(double x) { return __builtin_tan(x); }
SW_INLINE double sw_asin_f64(double x) { return __builtin_asin(x); }
SW_INLINE double sw_acos_f64(double x) { return __builtin_acos(x); }
SW_INLINE double sw_atan_f64(double x) { return __builtin_atan(x); }
SW_INLINE double sw_atan2_f64(double y, double x) { return __builtin_atan2(y, x); }
SW_INLINE double sw_sinh_f64(double x) { return __builtin_sinh(x); }
SW_INLINE double sw_cosh_f64(double x) { return __builtin_cosh(x); }
SW_INLINE double sw_asinh_f64(double x) { return __builtin_asinh(x); }
SW_INLINE double sw_acosh_f64(double x) { return __builtin_acosh(x); }
SW_INLINE double sw_atanh_f64(double x) { return __builtin_atanh(x); }
