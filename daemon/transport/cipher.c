#include "daemon/transport/cipher.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sodium.h>
#include <string.h>
#include <sys/auxv.h>

#include "base/error.h"
#include "base/symbol.h"

enum { NONCE_BYTES = 12 };

/* OpenSSL 3's stable interface is declared here, so that a build needs none of its files. */
enum { GCM_GET_TAG = 0x10, GCM_SET_TAG = 0x11, INIT_NO_ATEXIT = 0x80000 };
typedef struct evp_cipher_ctx_st evp_context;

static struct {
    int (*OPENSSL_init_crypto)(uint64_t options, const void *settings);
    void *(*EVP_CIPHER_fetch)(void *library, const char *name, const char *properties);
    evp_context *(*EVP_CIPHER_CTX_new)(void);
    void (*EVP_CIPHER_CTX_free)(evp_context *context);
    int (*EVP_CIPHER_CTX_ctrl)(evp_context *context, int type, int number, void *pointer);
    int (*EVP_CipherInit_ex)(evp_context *context, const void *cipher, void *engine,
                             const uint8_t *key, const uint8_t *nonce, int encrypts);
    int (*EVP_CipherUpdate)(evp_context *context, uint8_t *to, int *written, const uint8_t *from,
                            int bytes);
    int (*EVP_CipherFinal_ex)(evp_context *context, uint8_t *to, int *written);
    void *aes; /* NULL if it cannot be used */
} openssl;

static void load_openssl(void) {
    void *library = dlopen("libcrypto.so.3", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return;
    const char *missing = NULL;
#define FIND(name) openssl.name = (__typeof__(openssl.name))symbol_find(library, #name, &missing)
    FIND(OPENSSL_init_crypto);
    FIND(EVP_CIPHER_fetch);
    FIND(EVP_CIPHER_CTX_new);
    FIND(EVP_CIPHER_CTX_free);
    FIND(EVP_CIPHER_CTX_ctrl);
    FIND(EVP_CipherInit_ex);
    FIND(EVP_CipherUpdate);
    FIND(EVP_CipherFinal_ex);
    if (!missing && openssl.OPENSSL_init_crypto(INIT_NO_ATEXIT, NULL))
        openssl.aes = openssl.EVP_CIPHER_fetch(NULL, "AES-256-GCM", NULL);
}

static bool has_openssl(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_openssl);
    return openssl.aes != NULL;
}

enum cipher_kind cipher_fastest(void) {
    bool has_aes = sodium_init() >= 0 && crypto_aead_aes256gcm_is_available();
#if defined(__aarch64__)
    /* libsodium uses Arm's instructions only from 1.0.19 on. */
    has_aes = has_aes || ((getauxval(AT_HWCAP) & HWCAP_AES) && has_openssl());
#endif
    return has_aes ? CIPHER_AES_256_GCM : CIPHER_CHACHA20_POLY1305;
}

int cipher_init(struct cipher *cipher, enum cipher_kind kind, const struct key *key) {
    *cipher = (struct cipher){kind, *key};
    if (kind != CIPHER_AES_256_GCM || !has_openssl())
        return 0;
    cipher->openssl = openssl.EVP_CIPHER_CTX_new();
    return cipher->openssl &&
                   openssl.EVP_CipherInit_ex(cipher->openssl, openssl.aes, NULL, NULL, NULL, 1)
               ? 0
               : ERROR_NO_MEMORY();
}

void cipher_deinit(struct cipher *cipher) {
    if (cipher->openssl)
        openssl.EVP_CIPHER_CTX_free(cipher->openssl);
    sodium_memzero(cipher, sizeof *cipher);
}

static void take_nonce(struct cipher *cipher, size_t bytes, uint8_t nonce[static NONCE_BYTES]) {
    if (cipher->bytes >= CIPHER_BYTES_PER_KEY) {
        struct key next;
        crypto_generichash(next.bytes, sizeof next, NULL, 0, cipher->key.bytes, sizeof next);
        cipher->key = next;
        sodium_memzero(&next, sizeof next);
        cipher->records = cipher->bytes = 0;
        cipher->has_set_key = false;
    }
    memset(nonce, 0, NONCE_BYTES);
    memcpy(nonce, &cipher->records, sizeof cipher->records);
    cipher->records++;
    cipher->bytes += bytes + CIPHER_TAG_BYTES;
}

static bool run_openssl(struct cipher *cipher, const uint8_t *nonce, bool seals, const void *from,
                        size_t bytes, uint8_t *to) {
    const uint8_t *key = cipher->has_set_key ? NULL : cipher->key.bytes;
    cipher->has_set_key = true;
    int written;
    return openssl.EVP_CipherInit_ex(cipher->openssl, NULL, NULL, key, nonce, seals) > 0 &&
           openssl.EVP_CipherUpdate(cipher->openssl, to, &written, from, (int)bytes) > 0;
}

bool cipher_seal(struct cipher *cipher, const void *from, size_t bytes, void *to) {
    uint8_t nonce[NONCE_BYTES], *tag = (uint8_t *)to + bytes;
    take_nonce(cipher, bytes, nonce);
    if (cipher->openssl)
        return run_openssl(cipher, nonce, true, from, bytes, to) &&
               openssl.EVP_CipherFinal_ex(cipher->openssl, tag, &(int){0}) > 0 &&
               openssl.EVP_CIPHER_CTX_ctrl(cipher->openssl, GCM_GET_TAG, CIPHER_TAG_BYTES, tag) > 0;
    return (cipher->kind == CIPHER_AES_256_GCM
                ? crypto_aead_aes256gcm_encrypt_detached
                : crypto_aead_chacha20poly1305_ietf_encrypt_detached)(
               to, tag, NULL, from, bytes, NULL, 0, NULL, nonce, cipher->key.bytes) == 0;
}

bool cipher_open(struct cipher *cipher, void *data, size_t bytes,
                 const uint8_t tag[static CIPHER_TAG_BYTES]) {
    uint8_t nonce[NONCE_BYTES], rest[CIPHER_TAG_BYTES];
    take_nonce(cipher, bytes, nonce);
    if (cipher->openssl)
        return run_openssl(cipher, nonce, false, data, bytes, data) &&
               openssl.EVP_CIPHER_CTX_ctrl(cipher->openssl, GCM_SET_TAG, CIPHER_TAG_BYTES,
                                           (void *)tag) > 0 &&
               openssl.EVP_CipherFinal_ex(cipher->openssl, rest, &(int){0}) > 0;
    return (cipher->kind == CIPHER_AES_256_GCM
                ? crypto_aead_aes256gcm_decrypt_detached
                : crypto_aead_chacha20poly1305_ietf_decrypt_detached)(
               data, NULL, data, bytes, tag, NULL, 0, nonce, cipher->key.bytes) == 0;
}
