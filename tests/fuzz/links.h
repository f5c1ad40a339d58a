/* Stands between the daemons, on both sides of the seal. */
#pragma once

#include "tests/fuzz/step.h"

void links_reset(void);
void links_act(const struct script_step *step);
