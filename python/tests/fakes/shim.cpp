// A shim that says when it is installed, or refuses with the message in FAKE_SHIM_REFUSAL.

#include <cstdio>
#include <cstdlib>

extern "C" const char* snugmem_torch_install() {
  if (const char* refusal = std::getenv("FAKE_SHIM_REFUSAL")) return refusal;
  std::puts("shim installed");
  std::fflush(stdout);
  return nullptr;
}
