/* The encryption of one direction of one data connection.
 *
 * The nonce counts the records, so one that is changed, repeated, dropped or moved does not open.
 * AES-256-GCM comes from OpenSSL where that is installed, since it has twice the speed there, and
 * otherwise from libsodium. Both give the same bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "daemon/config/cluster_key.h"

enum { CIPHER_TAG_BYTES = 16 };

/* After this much, the key is replaced by its hash, long before GCM's bounds would weaken. */
#define CIPHER_BYTES_PER_KEY (UINT64_C(1) << 34)

enum cipher_kind { CIPHER_NONE, CIPHER_CHACHA20_POLY1305, CIPHER_AES_256_GCM };

struct cipher {
    enum cipher_kind kind;
    struct key key;
    uint64_t records, bytes;           /* under this key */
    struct evp_cipher_ctx_st *openssl; /* NULL if libsodium does the work */
    bool has_set_key;
};

/* AES if this CPU has instructions for it. */
enum cipher_kind cipher_fastest(void);

int cipher_init(struct cipher *cipher, enum cipher_kind kind, const struct key *key);
void cipher_deinit(struct cipher *cipher);

/* The tag follows the record at `to`. */
bool cipher_seal(struct cipher *cipher, const void *from, size_t bytes, void *to);
/* In place. False unless this is the very record that the other side sealed next. */
bool cipher_open(struct cipher *cipher, void *data, size_t bytes,
                 const uint8_t tag[static CIPHER_TAG_BYTES]);
