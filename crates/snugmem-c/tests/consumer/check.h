// Checks that end the program at the first failure.

#ifndef CHECK_H
#define CHECK_H

#include <snugmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB (UINT64_C(1) << 20)

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == SNUGMEM_STATUS_OK)
// The call fails with this status, and its message has these words.
#define FAILS(call, status, words) \
  CHECK((call) == SNUGMEM_STATUS_##status && strstr(snugmem_last_error(), words) != NULL)

static inline void check(bool holds, const char *text, const char *file, int line) {
  if (!holds) {
    fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, text, snugmem_last_error());
    exit(1);
  }
}

// The exit status for an absent device: skipped, unless SNUGMEM_REQUIRE names it.
static inline int absent(const char *device, const char *reason) {
  const char *required = getenv("SNUGMEM_REQUIRE");
  bool is_required = required != NULL && strstr(required, device) != NULL;
  fprintf(stderr, "%s %s: %s\n", is_required ? "missing" : "skipped", device, reason);
  return is_required ? 1 : 77;
}

#endif
