/* Fills a user's histograms from their ranks' past calls, so that a call itself counts nothing. */
#pragma once

#include "daemon/core/group.h"

/* Adds the operations since the last time. If a channel has had more than it keeps, the last of
 * them stand for the rest. */
void operation_times_count(struct group *group);
