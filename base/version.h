#pragma once

#include <gradbus.h>

#define VERSION_SPELL(major, minor, patch) #major "." #minor "." #patch
#define VERSION_EXPAND(major, minor, patch) VERSION_SPELL(major, minor, patch)
#define VERSION_TEXT \
    VERSION_EXPAND(GRADBUS_VERSION_MAJOR, GRADBUS_VERSION_MINOR, GRADBUS_VERSION_PATCH)
