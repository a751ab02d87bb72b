// Binds buffers to pooled memory, on the program's own VkDevice and on one that snugmem opens.

#include <vulkan/vulkan.h>

#include "check.h"

#define VK(call) CHECK((call) == VK_SUCCESS)
#define SIZE 4096

static int complaints;

static VKAPI_ATTR VkBool32 VKAPI_CALL complain(VkDebugUtilsMessageSeverityFlagBitsEXT severity,
                                               VkDebugUtilsMessageTypeFlagsEXT type,
                                               const VkDebugUtilsMessengerCallbackDataEXT *data,
                                               void *context) {
  (void)severity, (void)type, (void)context;
  fprintf(stderr, "%s\n", data->pMessage);
  complaints++;
  return VK_FALSE;
}

static VkBuffer make_buffer(VkDevice device, VkMemoryRequirements *needs) {
  VkBufferCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .size = SIZE,
      .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  VkBuffer buffer;
  VK(vkCreateBuffer(device, &info, NULL, &buffer));
  vkGetBufferMemoryRequirements(device, buffer, needs);
  return buffer;
}

static VkBuffer bind_buffer(VkDevice device, snugmem_resource *from, snugmem_allocation *block) {
  VkMemoryRequirements needs;
  VkBuffer buffer = make_buffer(device, &needs);
  *block = (snugmem_allocation)SNUGMEM_INIT(snugmem_allocation);
  OK(snugmem_allocate(from, needs.size, needs.alignment, NULL, block));
  VK(vkBindBufferMemory(device, buffer, (VkDeviceMemory)block->object, block->offset));
  return buffer;
}

// Copies each of the three buffers to the next, and waits.
static void copy_along(VkDevice device, const VkBuffer buffers[3]) {
  VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
  VkCommandBufferAllocateInfo one = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                     .commandBufferCount = 1};
  VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  VkMemoryBarrier written = {.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                             .srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                             .dstAccessMask = VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_HOST_READ_BIT};
  VkCommandBuffer commands;
  VK(vkCreateCommandPool(device, &pool, NULL, &one.commandPool));
  VK(vkAllocateCommandBuffers(device, &one, &commands));
  VK(vkBeginCommandBuffer(commands, &begin));
  for (int i = 0; i < 2; i++) {
    vkCmdCopyBuffer(commands, buffers[i], buffers[i + 1], 1, &(VkBufferCopy){.size = SIZE});
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT,
                         VK_PIPELINE_STAGE_TRANSFER_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                         &written, 0, NULL, 0, NULL);
  }
  VK(vkEndCommandBuffer(commands));

  VkQueue queue;
  VkSubmitInfo submit = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                         .commandBufferCount = 1,
                         .pCommandBuffers = &commands};
  vkGetDeviceQueue(device, 0, 0, &queue);
  VK(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
  VK(vkQueueWaitIdle(queue));
  vkDestroyCommandPool(device, one.commandPool, NULL);
}

static void data_passes_through_pooled_buffers(snugmem_device *ours, VkDevice device) {
  VkMemoryRequirements needs;
  vkDestroyBuffer(device, make_buffer(device, &needs), NULL);
  snugmem_resource *local, *visible, *pool, *none;
  OK(snugmem_resource_device(ours, SNUGMEM_MEMORY_DEVICE_LOCAL, &local));
  OK(snugmem_resource_vulkan(ours, SNUGMEM_MEMORY_HOST_VISIBLE, needs.memoryTypeBits, &visible));
  OK(snugmem_resource_pooled(visible, NULL, &pool));
  FAILS(snugmem_resource_vulkan(ours, SNUGMEM_MEMORY_DEVICE_LOCAL, 0, &none), UNSUPPORTED, "type");
  FAILS(snugmem_resource_device(ours, SNUGMEM_MEMORY_MANAGED, &none), UNSUPPORTED, "Managed");
  FAILS(snugmem_resource_paged(ours, NULL, &none), UNSUPPORTED, "paging");

  snugmem_resource *sources[3] = {pool, local, pool};
  snugmem_allocation blocks[3];
  VkBuffer buffers[3];
  for (int i = 0; i < 3; i++) buffers[i] = bind_buffer(device, sources[i], &blocks[i]);
  CHECK(blocks[0].object == blocks[2].object && blocks[1].pointer == NULL);
  memset(blocks[0].pointer, 0x5a, SIZE);
  memset(blocks[2].pointer, 0, SIZE);
  copy_along(device, buffers);
  CHECK(memcmp(blocks[0].pointer, blocks[2].pointer, SIZE) == 0);

  FAILS(snugmem_free(pool, &blocks[1]), UNKNOWN_ALLOCATION, "foreign");
  for (int i = 0; i < 3; i++) {
    vkDestroyBuffer(device, buffers[i], NULL);
    OK(snugmem_free(sources[i], &blocks[i]));
  }
  snugmem_resource_destroy(local);
  snugmem_resource_destroy(visible);
  snugmem_resource_destroy(pool);
}

static void on_our_own_device(VkInstance instance) {
  uint32_t count = 1;
  VkPhysicalDevice physical;
  CHECK(vkEnumeratePhysicalDevices(instance, &count, &physical) >= 0 && count == 1);
  VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                   .queueCount = 1,
                                   .pQueuePriorities = &(float){1}};
  VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                             .queueCreateInfoCount = 1,
                             .pQueueCreateInfos = &queue};
  VkDevice device;
  VK(vkCreateDevice(physical, &info, NULL, &device));

  void (*loader)(void) = (void (*)(void))vkGetInstanceProcAddr;
  snugmem_device *ours;
  snugmem_vulkan_handles handles = SNUGMEM_INIT(snugmem_vulkan_handles);
  handles.instance = instance;
  handles.physical_device = physical;
  FAILS(snugmem_device_from_vulkan(&handles, loader, &ours), BAD_ARGUMENT, "device is null");
  handles.device = device;
  handles.flags = 2;
  FAILS(snugmem_device_from_vulkan(&handles, loader, &ours), BAD_ARGUMENT, "unknown flag");
  handles.flags = 0;
  OK(snugmem_device_from_vulkan(&handles, loader, &ours));
  data_passes_through_pooled_buffers(ours, device);
  snugmem_device_destroy(ours);
  vkDestroyDevice(device, NULL);
}

static void on_an_opened_device(snugmem_device *opened) {
  snugmem_vulkan_handles handles = SNUGMEM_INIT(snugmem_vulkan_handles);
  snugmem_resource *visible;
  snugmem_allocation block;
  OK(snugmem_device_get_vulkan(opened, &handles));
  OK(snugmem_resource_device(opened, SNUGMEM_MEMORY_HOST_VISIBLE, &visible));
  vkDestroyBuffer(handles.device, bind_buffer(handles.device, visible, &block), NULL);
  OK(snugmem_free(visible, &block));
  snugmem_resource_destroy(visible);
}

int main(void) {
  snugmem_device *opened, *none;
  if (snugmem_device_open(SNUGMEM_BACKEND_VULKAN, 0, &opened) == SNUGMEM_STATUS_UNAVAILABLE) {
    return absent("vulkan", snugmem_last_error());
  }
  FAILS(snugmem_device_open(SNUGMEM_BACKEND_VULKAN, 99, &none), UNAVAILABLE, "99");
  on_an_opened_device(opened);
  snugmem_device_destroy(opened);

  VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                   .apiVersion = VK_API_VERSION_1_1};
  VkInstanceCreateInfo info = {
      .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
      .pApplicationInfo = &application,
      .enabledLayerCount = 1,
      .ppEnabledLayerNames = &(const char *){"VK_LAYER_KHRONOS_validation"},
      .enabledExtensionCount = 1,
      .ppEnabledExtensionNames = &(const char *){VK_EXT_DEBUG_UTILS_EXTENSION_NAME}};
  VkInstance instance;
  if (vkCreateInstance(&info, NULL, &instance) != VK_SUCCESS) {
    return absent("vulkan", "no validation layer");
  }
#define LOAD(name) ((PFN_##name)vkGetInstanceProcAddr(instance, #name))
  VkDebugUtilsMessengerCreateInfoEXT listener = {
      .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
      .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                         VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
      .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
      .pfnUserCallback = complain};
  VkDebugUtilsMessengerEXT messenger;
  VK(LOAD(vkCreateDebugUtilsMessengerEXT)(instance, &listener, NULL, &messenger));
  on_our_own_device(instance);
  LOAD(vkDestroyDebugUtilsMessengerEXT)(instance, messenger, NULL);
  vkDestroyInstance(instance, NULL);
  CHECK(complaints == 0);
  return 0;
}
