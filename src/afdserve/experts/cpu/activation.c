/* The activations of reference.py. All but GELU's are arithmetic alone, and so become vectors. */
#include <math.h>

#define LIMIT 7.0f

/* In the order of ACTIVATIONS there. */
typedef enum { SILU, GELU, GELU_TANH, SWIGLU_OAI, SWIGLU_STEP, RELU2_NO_MUL } Activation;

/* By masks, since GCC makes no vectors of a choice between floats that may trap. */
INLINE float choose(int first, float a, float b) {
    return float_of((bits_of(a) & -first) | (bits_of(b) & (first - 1)));
}

INLINE float at_most(float value, float limit) { return choose(value > limit, limit, value); }
INLINE float clamped(float value, float limit) { return -at_most(-at_most(value, limit), limit); }

/* e^-x is 2^n e^r, with r small enough for the series to be within two units of the last place. */
INLINE float sigmoid(float x) {
    const float reach = 87, power = clamped(-x, reach);
    const float shifted = power * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const float r = power - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1;
#pragma GCC unroll 7
    for (int term = 7; term; term--) series = 1 + series * r * (1.0f / term);
    return choose(x < -reach, 0, 1 / (1 + float_of(bits_of(series) + (bits_of(shifted) << 23))));
}

INLINE float activated(const float *y, int64_t i, int64_t width, const Activation activation) {
    const float gate = activation == SWIGLU_OAI ? at_most(y[2 * i], LIMIT) : y[i];
    switch (activation) {
    case SILU:
        return gate * sigmoid(gate) * y[width + i];
    case GELU:
        return gate / 2 * (1 + erff(gate * 0.70710678f)) * y[width + i];
    case GELU_TANH:
        return gate * sigmoid(1.59576912f * gate * (1 + 0.044715f * gate * gate)) * y[width + i];
    case SWIGLU_OAI:
        return gate * sigmoid(1.702f * gate) * (clamped(y[2 * i + 1], LIMIT) + 1);
    case SWIGLU_STEP:
        return at_most(gate * sigmoid(gate), LIMIT) * clamped(y[width + i], LIMIT);
    default:
        return choose(gate < 0, 0, gate * gate);
    }
}

/* How many values the first product gives for each of `width`. */
INLINE int64_t projections(Activation activation) { return activation == RELU2_NO_MUL ? 1 : 2; }

static void activate(float *restrict to, const float *restrict y, int64_t width, Activation which) {
#define ACTIVATE(name) \
    for (int64_t i = 0; i < (which == name) * width; i++) to[i] = activated(y, i, width, name)
    ACTIVATE(SILU);
    ACTIVATE(GELU);
    ACTIVATE(GELU_TANH);
    ACTIVATE(SWIGLU_OAI);
    ACTIVATE(SWIGLU_STEP);
    ACTIVATE(RELU2_NO_MUL);
}
