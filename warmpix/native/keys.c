/* Keys from text, and by BLAKE3's derivation from one chunk. sources/keys.py has the references. */

#include "native.h"

#include <string.h>

typedef uint32_t u32;

enum { CHUNK_START = 1, CHUNK_END = 2, ROOT = 8, KEY_CONTEXT = 32, KEY_MATERIAL = 64 };
enum { BLOCK_BYTES = 64, CHUNK_BYTES = 1024, HASH_BYTES = 32 };

static const u32 IV[8] = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
                          0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};
static const int PERMUTATION[16] = {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};

static inline u32 rotate(u32 x, int bits) { return x >> bits | x << (32 - bits); }

static inline void mix(u32 *s, int a, int b, int c, int d, const u32 *two) {
  s[a] += s[b] + two[0], s[d] = rotate(s[d] ^ s[a], 16), s[c] += s[d], s[b] = rotate(s[b] ^ s[c], 12);
  s[a] += s[b] + two[1], s[d] = rotate(s[d] ^ s[a], 8), s[c] += s[d], s[b] = rotate(s[b] ^ s[c], 7);
}

/* Folds up to a block into `hash`. Words are little-endian, as the kernels' hosts are. */
static void compress(u32 hash[8], const char *data, size_t size, u32 flags) {
  u32 m[16] = {0}, next[16], s[16] = {[14] = (u32)size, [15] = flags};
  memcpy(m, data, size), memcpy(s, hash, HASH_BYTES), memcpy(s + 8, IV, HASH_BYTES / 2);
  for (int round = 0; round < 7; ++round) {
    for (int i = 0; i < 4; ++i) mix(s, i, 4 + i, 8 + i, 12 + i, m + 2 * i);
    for (int i = 0; i < 4; ++i) mix(s, i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4, m + 8 + 2 * i);
    for (int i = 0; i < 16; ++i) next[i] = m[PERMUTATION[i]];
    memcpy(m, next, sizeof m);
  }
  for (int i = 0; i < 8; ++i) hash[i] = s[i] ^ s[i + 8];
}

static void hash_chunk(u32 hash[8], const char *data, size_t size, u32 flags) {
  u32 start = CHUNK_START;
  for (; size > BLOCK_BYTES; data += BLOCK_BYTES, size -= BLOCK_BYTES, start = 0)
    compress(hash, data, BLOCK_BYTES, flags | start);
  compress(hash, data, size, flags | start | CHUNK_END | ROOT);
}

FUNCTION(derive_keys) {
  Arguments a;
  u32 context_key[8];
  (void)module;
  if (!read_arguments(&a, "aaa", args, count)) return NULL;
  if (a.arrays[2].len > CHUNK_BYTES) return PyErr_SetString(PyExc_ValueError, "the context is too long"), finish_call(&a, 0);
  memcpy(context_key, IV, HASH_BYTES);
  hash_chunk(context_key, a.arrays[2].buf, a.arrays[2].len, KEY_CONTEXT);
  const unsigned char *digest = a.arrays[1].buf;
  u32 *key = a.arrays[0].buf;
  for (Py_ssize_t left = a.arrays[1].len / HASH_BYTES; left--; digest += HASH_BYTES, key += 8) {
    char text[2 * HASH_BYTES];
    for (int i = 0; i < 2 * HASH_BYTES; ++i) text[i] = "0123456789abcdef"[digest[i / 2] >> (i % 2 ? 0 : 4) & 15];
    memcpy(key, context_key, HASH_BYTES);
    hash_chunk(key, text, sizeof text, KEY_MATERIAL);
  }
  return finish_call(&a, 0);
}

FUNCTION(fill_keys) {
  Arguments a;
  (void)module;
  if (!read_arguments(&a, "ao", args, count)) return NULL;
  unsigned char *key = a.arrays[0].buf;
  for (Py_ssize_t i = 0, size; i < a.arrays[0].len / HASH_BYTES; ++i, key += HASH_BYTES) {
    PyObject *given = PyList_GetItem(args[1], i);
    const char *text = given ? PyUnicode_AsUTF8AndSize(given, &size) : NULL;
    unsigned char digits[2 * HASH_BYTES] = {0}, wrong = !text || size != sizeof digits;
    if (!text) PyErr_Clear();
    if (!wrong) memcpy(digits, text, sizeof digits);
    for (unsigned char *c = digits; c < digits + sizeof digits; ++c) { /* without branches */
      wrong |= ((unsigned char)(*c - '0') > 9) & ((unsigned char)(*c - 'a') > 5);
      *c = (*c & 15) + 9 * (*c >> 6);
    }
    for (int at = 0; at < HASH_BYTES; ++at) key[at] = digits[2 * at] << 4 | digits[2 * at + 1];
    if (wrong) memset(key, 0, HASH_BYTES);
  }
  return finish_call(&a, 0);
}

static PyMethodDef functions[] = {ENTRY(derive_keys), ENTRY(fill_keys), {0}};

int add_keys(PyObject *module) { return PyModule_AddFunctions(module, functions); }
