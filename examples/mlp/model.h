/* A perceptron with one hidden ReLU layer and a softmax loss. */
#pragma once

#include "dataset.h"

enum { HIDDEN = 128 };

/* Weights, or anything of their shape. It is all floats, and so can be passed as one array. */
struct model {
    float hidden[PIXELS][HIDDEN], hidden_bias[HIDDEN];
    float output[CLASSES][HIDDEN], output_bias[CLASSES];
};

enum { MODEL_FLOATS = sizeof(struct model) / sizeof(float) };

uint32_t random_next(uint64_t *state);
void model_randomise(struct model *model, uint64_t seed);
int model_predict(const struct model *model, const uint8_t *image);
/* Adds one example's gradient to `gradient`, and returns its loss. */
float model_learn(const struct model *model, const uint8_t *image, int label,
                  struct model *gradient);
