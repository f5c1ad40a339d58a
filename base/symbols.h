/* Names a place in this process's code, from the file that it was loaded from. */
#pragma once

#include "base/text.h"

/* Appends the best that the file allows for the call before a return address: "train.c:88",
 * "step+0x4f" or "trainer+0x11a9". */
void symbols_describe_call(const void *return_address, struct text *text);
