// What every kernel can use, part three: functions of a float. docs/maths.md lists their error bounds.
//
// Each polynomial is a minimax fit for the relative error of the function's result, found by Lawson's iteratively
// reweighted least squares on Chebyshev nodes. Coefficients were rounded one at a time, lowest degree first, and the
// rest fitted again. "Fit error" is that of the rounded coefficients in exact arithmetic; an ulp is 6e-8 to 1.2e-7.
//
// The functions that training spends its time in are computed in float. Their polynomials take two terms a step, since
// the chain of dependent operations is what limits their speed. The others are computed in double, where the textbook
// formula is accurate enough and only the last rounding counts.

// Floats near this one are 1 apart. Adding it rounds to an integer, and leaves that integer in the low bits.
#define SW_ROUNDER_F32 0x1.8p23f

#define SW_LN2_HIGH_F32 0x1.62e43p-1f
#define SW_LN2_LOW_F32 -0x1.05c61p-29f

// ---- Clamps that let a NaN through
//
// Comparing floats costs a compare and a blend for each bound, while an integer minimum is one quick instruction. Among
// floats of one sign, the bits grow with the magnitude. So a signed minimum limits the positive floats and passes the
// negative, and an unsigned one does the reverse. The offset carries each NaN round to the bottom of the other sign's
// range, where neither touches it.

#define SW_NAN_OFFSET 0x007fffffu

// `bound` is positive.
SW_INLINE float sw_at_most_f32(float x, float bound) {
    int32_t value = sw_bits_f32(x) + SW_NAN_OFFSET, limit = sw_bits_f32(bound) + SW_NAN_OFFSET;
    return sw_from_bits_f32((value < limit ? value : limit) - SW_NAN_OFFSET);
}

// `bound` is negative.
SW_INLINE float sw_at_least_f32(float x, float bound) {
    uint32_t value = sw_bits_f32(x) + SW_NAN_OFFSET, limit = sw_bits_f32(bound) + SW_NAN_OFFSET;
    return sw_from_bits_f32((value < limit ? value : limit) - SW_NAN_OFFSET);
}

// ---- Exponentials

// 2^n for n in [-126, 127], and 0 for n = -127. Only the low nine bits of n count.
SW_INLINE float sw_power_of_two_f32(uint32_t n) { return sw_from_bits_f32((n << 23) + (127 << 23)); }

// e^r - 1 = r + r^2 p(r) for |r| <= ln 2 / 2. Fit error 1.4e-8.
SW_INLINE float sw_expm1_near_zero_f32(float r) {
    float square = r * r;
    float p = sw_fma_f32(0.0013870696f, square, sw_fma_f32(0.008366272f, r, 0.041667435f));
    p = sw_fma_f32(p, square, sw_fma_f32(0.16666546f, r, 0.49999997f));
    return sw_fma_f32(p, square, r);
}

// e^x = 2^n (1 + excess), where n = round(x / ln 2) is held as the bits of n + SW_ROUNDER_F32.
typedef struct { uint32_t n; float excess; } sw_exponential_f32;

SW_INLINE sw_exponential_f32 sw_split_exponential_f32(float x) {
    float rounded = sw_fma_f32(x, (float)SW_LOG2_E, SW_ROUNDER_F32);
    float n = rounded - SW_ROUNDER_F32;
    float r = sw_fma_f32(n, -SW_LN2_LOW_F32, sw_fma_f32(n, -SW_LN2_HIGH_F32, x));
    return (sw_exponential_f32){sw_bits_f32(rounded), sw_expm1_near_zero_f32(r)};
}

// The same without the low part of ln 2, which errs by 2e-9 |n| of e^x. Next to 1 that is nothing, if x <= 0.
SW_INLINE sw_exponential_f32 sw_split_small_exponential_f32(float x) {
    float rounded = sw_fma_f32(x, (float)SW_LOG2_E, SW_ROUNDER_F32);
    float r = sw_fma_f32(rounded - SW_ROUNDER_F32, -SW_LN2_HIGH_F32, x);
    return (sw_exponential_f32){sw_bits_f32(rounded), sw_expm1_near_zero_f32(r)};
}

// 2^n is applied in two halves, so that overflow and subnormal results need no cases of their own. At n = -254 both
// halves are zero. Clamping there lets a masked score of -inf give 0 without an underflow, which some processors
// handle very slowly.
SW_INLINE float sw_join_exponential_f32(sw_exponential_f32 e) {
    uint32_t half = e.n >> 1;
    float scale = sw_power_of_two_f32(half);
    return sw_fma_f32(e.excess, scale, scale) * sw_power_of_two_f32(e.n - half);
}

SW_INLINE float sw_exp_f32(float x) {
    return sw_join_exponential_f32(sw_split_exponential_f32(sw_at_most_f32(sw_at_least_f32(x, -176), 89)));
}

SW_INLINE float sw_exp2_f32(float x) {
    x = sw_at_most_f32(sw_at_least_f32(x, -254), 129);
    float rounded = x + SW_ROUNDER_F32;
    float r = (x - (rounded - SW_ROUNDER_F32)) * SW_LN2_HIGH_F32;
    return sw_join_exponential_f32((sw_exponential_f32){sw_bits_f32(rounded), sw_expm1_near_zero_f32(r)});
}

// 2^n excess + (2^n - 1), computed at half size because 2^n itself may overflow.
SW_INLINE float sw_expm1_f32(float x) {
    sw_exponential_f32 e = sw_split_exponential_f32(sw_at_most_f32(sw_at_least_f32(x, -20), 89));
    float half_scale = sw_power_of_two_f32(e.n - 1);
    float result = 2 * sw_fma_f32(half_scale, e.excess, half_scale - 0.5f);
    return sw_abs_f32(x) < 0x1p-25f ? x : result;
}

// (1 - e^-2|x|) / (1 + e^-2|x|). The 1 is combined with 2^n before the excess is, so nothing cancels near zero.
SW_INLINE float sw_tanh_f32(float x) {
    sw_exponential_f32 e = sw_split_small_exponential_f32(-2 * sw_at_most_f32(sw_abs_f32(x), 10));
    float scale = sw_power_of_two_f32(e.n);
    return sw_copysign_f32(sw_fma_f32(-scale, e.excess, 1 - scale) / sw_fma_f32(scale, e.excess, 1 + scale), x);
}

// In terms of e^-|x|, which cannot overflow.
SW_INLINE float sw_sigmoid_f32(float x) {
    float small = sw_join_exponential_f32(sw_split_exponential_f32(sw_at_least_f32(-sw_abs_f32(x), -176)));
    return (x < 0 ? small : 1) / (1 + small);
}

SW_INLINE float sw_sinh_f32(float x) {
    double grown = sw_expm1_f64(sw_at_most_f32(sw_abs_f32(x), 90));
    return sw_copysign_f32(0.5 * (grown + grown / (grown + 1)), x);
}

SW_INLINE float sw_cosh_f32(float x) {
    double grown = sw_exp_f64(sw_abs_f32(x));
    return 0.5 * (grown + 1 / grown);
}

// ---- Logarithms

// x = 2^exponent m, and rest = ln m. For zero, infinite, negative and NaN x, the rest is the whole answer.
typedef struct { float exponent, rest; } sw_logarithm_f32;

// m = 1 + f lies in [2/3, 4/3), and ln(1 + f) = f + f^2 p(f). Fit error 2.7e-8.
SW_INLINE sw_logarithm_f32 sw_split_logarithm_f32(float x) {
    // The bits of a subnormal, read as an integer, are 2^149 x. Converting that normalises it.
    uint32_t normalised = sw_bits_f32((int32_t)sw_bits_f32(x)) - (149 << 23);
    uint32_t bits = x < 0x1p-126f ? normalised : sw_bits_f32(x);
    uint32_t offset = bits - sw_bits_f32(2.0f / 3);
    float exponent = (int32_t)offset >> 23;
    float f = sw_from_bits_f32((offset & 0x007fffff) + sw_bits_f32(2.0f / 3)) - 1, square = f * f;
    float p = sw_fma_f32(0.14020583f, f, -0.15383598f);
    p = sw_fma_f32(p, square, sw_fma_f32(0.13997135f, f, -0.1641703f));
    p = sw_fma_f32(p, square, sw_fma_f32(0.20011073f, f, -0.2500775f));
    p = sw_fma_f32(p, square, sw_fma_f32(0.333332f, f, -0.49999937f));
    float rest = x < __builtin_inff() ? sw_fma_f32(p, square, f) : x;
    rest = x == 0 ? -__builtin_inff() : rest;
    return (sw_logarithm_f32){exponent, x < 0 ? __builtin_nanf("") : rest};
}

SW_INLINE float sw_log_f32(float x) {
    sw_logarithm_f32 parts = sw_split_logarithm_f32(x);
    return sw_fma_f32(parts.exponent, SW_LN2_HIGH_F32, parts.rest);
}

SW_INLINE float sw_log2_f32(float x) {
    sw_logarithm_f32 parts = sw_split_logarithm_f32(x);
    return sw_fma_f32(parts.rest, (float)SW_LOG2_E, parts.exponent);
}

SW_INLINE float sw_log10_f32(float x) {
    sw_logarithm_f32 parts = sw_split_logarithm_f32(x);
    return sw_fma_f64(parts.exponent, SW_LN2_HIGH, parts.rest) * 0.4342944819032518;
}

// Rounding u = 1 + x loses x - (u - 1), and the logarithm's slope there is 1 / u.
SW_INLINE float sw_log1p_f32(float x) {
    float u = 1 + x;
    float correction = (x - (u - 1)) / u;
    return sw_copysign_f32(sw_log_f32(u) + (correction == correction ? correction : 0), x);
}

// ln(a + sqrt(a^2 + 1)). Below 2^-13 the sum would lose a's low bits, but there the result rounds to x.
SW_INLINE float sw_asinh_f32(float x) {
    double a = sw_abs_f32(x);
    float result = sw_copysign_f32(sw_log_f64(a + sw_sqrt_f64(sw_fma_f64(a, a, 1))), x);
    return sw_abs_f32(x) < 0x1p-13f ? x : result;
}

SW_INLINE float sw_acosh_f32(float x) {
    float result = sw_log_f64(x + sw_sqrt_f64(sw_fma_f64(x, x, -1)));
    return x < 1 ? __builtin_nanf("") : result;
}

SW_INLINE float sw_atanh_f32(float x) {
    float result = 0.5 * sw_log_f64((1.0 + x) / (1.0 - x));
    return sw_abs_f32(x) < 0x1p-13f ? x : result;
}

// e^(y ln |x|), with the special cases of C's pow.
SW_INLINE float sw_pow_f32(float x, float y) {
    float magnitude = sw_exp_f64(y * sw_log_f64(sw_abs_f32(x)));
    magnitude = ((sw_abs_f32(x) == 1) & (y == y)) ? 1 : magnitude;
    float integer = sw_round_f32(y);
    float result = sw_round_f32(0.5f * integer) != 0.5f * integer ? sw_copysign_f32(magnitude, x) : magnitude;
    float fractional = ((x < 0) & (x > -__builtin_inff())) ? __builtin_nanf("") : magnitude;
    result = integer == y ? result : fractional;
    return ((x == 1) | (y == 0)) ? 1 : result;
}

// ---- Error functions

// erf a = 1 - e^t, with t = ln(erfc a) = a p(a) - a. One smooth p serves all of [0, 4], past which erf rounds to 1.
// Fit error 4.3e-9.
SW_INLINE float sw_erf_f32(float x) {
    float a = sw_at_most_f32(sw_abs_f32(x), 4), square = a * a;
    float p = sw_fma_f32(9.387782e-06f, square, sw_fma_f32(-0.000118860255f, a, 0.00063736114f));
    p = sw_fma_f32(p, square, sw_fma_f32(-0.0016756743f, a, 0.0001695036f));
    p = sw_fma_f32(p, square, sw_fma_f32(0.019147823f, a, -0.102776304f));
    p = sw_fma_f32(p, square, sw_fma_f32(-0.63661957f, a, -0.12837917f));
    sw_exponential_f32 e = sw_split_small_exponential_f32(sw_fma_f32(p, a, -a));
    float scale = sw_power_of_two_f32(e.n);
    return sw_copysign_f32(sw_fma_f32(-scale, e.excess, 1 - scale), x);
}

// erfc a = e^(-a^2) t p(t), with t = 1 / (1 + 0.4 a), for a in [0, 10.1], past which it rounds to 0. Fit error 8.1e-9.
SW_INLINE float sw_erfc_f32(float x) {
    double a = sw_abs_f32(x), t = 1 / sw_fma_f64(a, 0.4, 1);
    double p = -0.0293991915155;
    p = sw_fma_f64(p, t, 0.196952644104);
    p = sw_fma_f64(p, t, -0.496315723303);
    p = sw_fma_f64(p, t, 0.54410454967);
    p = sw_fma_f64(p, t, -0.281594137779);
    p = sw_fma_f64(p, t, 0.270576803569);
    p = sw_fma_f64(p, t, 0.130194924395);
    p = sw_fma_f64(p, t, 0.214808582236);
    p = sw_fma_f64(p, t, 0.224965332661);
    p = sw_fma_f64(p, t, 0.22570622403);
    double tail = sw_exp_f64(-a * a) * t * p;
    return (double)x < 0 ? 2 - tail : tail;
}

// ---- Trigonometry

SW_INLINE double sw_without_whole_turns(double turns) { return turns - sw_round_f64(turns); }

// An angle in turns, in [-1/2, 1/2], for any float. 1 / 2 pi is cut into pieces of 28 bits, so that the product of each
// with a 24-bit angle is exact and its whole turns can be dropped without loss. The error is about 2^-54 turns.
SW_INLINE double sw_turns(double angle) {
    double turns = sw_without_whole_turns(angle * 0x1.45f306ep-3);
    turns = sw_without_whole_turns(sw_fma_f64(angle, -0x1.b1bbebp-34, turns));
    turns = sw_without_whole_turns(sw_fma_f64(angle, 0x1.4fe13a8p-61, turns));
    turns = sw_without_whole_turns(sw_fma_f64(angle, 0x1.f47d4d4p-88, turns));
    turns = sw_without_whole_turns(sw_fma_f64(angle, -0x1.11f925p-117, turns));
    return sw_fma_f64(angle, 0x1.4acc9e21c821p-145, turns);
}

// sin(2 pi t) = t p(t^2) for |t| <= 1/4. Fit error 5.4e-9.
SW_INLINE double sw_sin_within_quarter_turn(double t) {
    double square = t * t;
    double p = 39.7110825445;
    p = sw_fma_f64(p, square, -76.575015751);
    p = sw_fma_f64(p, square, 81.6022323752);
    p = sw_fma_f64(p, square, -41.3416774987);
    p = sw_fma_f64(p, square, 6.28318527389);
    return p * t;
}

SW_INLINE double sw_sin_of_turns(double turns) {
    return sw_sin_within_quarter_turn(sw_abs_f64(turns) > 0.25 ? sw_copysign_f64(0.5, turns) - turns : turns);
}

SW_INLINE double sw_cos_of_turns(double turns) { return sw_sin_within_quarter_turn(0.25 - sw_abs_f64(turns)); }

// The odd functions work on |x| and put the sign back, since dropping whole turns would turn -0 into +0.
SW_INLINE float sw_sin_f32(float x) { return (float)sw_sin_of_turns(sw_turns(sw_abs_f32(x))) * sw_copysign_f32(1, x); }

SW_INLINE float sw_cos_f32(float x) { return sw_cos_of_turns(sw_turns(sw_abs_f32(x))); }

SW_INLINE float sw_tan_f32(float x) {
    double turns = sw_turns(sw_abs_f32(x));
    return (float)(sw_sin_of_turns(turns) / sw_cos_of_turns(turns)) * sw_copysign_f32(1, x);
}

// The angle of the point (x, y), folded into the first octant. There atan t = t + t^3 p(t^2). Fit error 2.6e-9.
SW_INLINE float sw_angle(double y, double x) {
    double rise = sw_abs_f64(y), run = sw_abs_f64(x);
    double t = (rise > run ? run : rise) / (rise > run ? rise : run);
    t = rise == run ? 1 : t;  // Both may be infinite,
    t = rise + run == 0 ? 0 : t;  // or both zero.
    double square = t * t;
    double p = -0.00179361905775;
    p = sw_fma_f64(p, square, 0.0109145946338);
    p = sw_fma_f64(p, square, -0.031177826825);
    p = sw_fma_f64(p, square, 0.0579575765431);
    p = sw_fma_f64(p, square, -0.0840344948455);
    p = sw_fma_f64(p, square, 0.109521855518);
    p = sw_fma_f64(p, square, -0.142642416537);
    p = sw_fma_f64(p, square, 0.199985482838);
    p = sw_fma_f64(p, square, -0.333332990892);
    double angle = sw_fma_f64(p * square, t, t);
    angle = rise > run ? SW_PI / 2 - angle : angle;
    angle = sw_copysign_f64(1, x) < 0 ? SW_PI - angle : angle;
    return sw_copysign_f64(angle, y);
}

SW_INLINE float sw_atan2_f32(float y, float x) { return sw_angle(y, x); }
SW_INLINE float sw_atan_f32(float x) { return sw_angle(x, 1); }
SW_INLINE float sw_asin_f32(float x) { return sw_angle(x, sw_sqrt_f64(sw_fma_f64(-x, x, 1))); }
SW_INLINE float sw_acos_f32(float x) { return sw_angle(sw_sqrt_f64(sw_fma_f64(-x, x, 1)), x); }

// ---- From libm

SW_INLINE float sw_lgamma_f32(float x) { return __builtin_lgamma(x); }
