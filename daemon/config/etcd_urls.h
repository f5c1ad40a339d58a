/* The addresses of an etcd's members, as one text: "https://a:2379,https://b:2379". */
#pragma once

#include <stddef.h>

enum { ETCD_URLS_BYTES = 1024 };

/* Takes commas or blanks between the URLs, and gives the form above. `what` names the setting. */
int etcd_urls_parse(const char *what, const char *text, char urls[static ETCD_URLS_BYTES]);
