// Keeps Vulkan drivers loaded. Once one is unloaded, what its globals point to looks like a leak.
int dlclose(void *library) {
  (void)library;
  return 0;
}
