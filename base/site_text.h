/* A call site as text, such as "train.py:88". */
#pragma once

enum { SITE_BYTES = 64 };

/* Empty if the site is not known. One that a function returns lives to the end of the full
 * expression. */
struct site_text {
    char chars[SITE_BYTES];
};
