// The test device's runtime for Paddle: memory, streams and collectives, through `device_ext.h`.
#include <cstring>
#include <functional>
#include <iostream>
#include <utility>
#include <vector>

#include "driver.h"
#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

using testdevice::Mailbox;

struct C_CCLComm_st : Mailbox {
  using Mailbox::Mailbox;
};

namespace {

constexpr size_t kIdBytes = 32;
thread_local int current_device = 0;
int open_groups = 0;
std::vector<std::function<void()>> receives_of_the_group;

template <typename... Arguments>
C_Status Nothing(Arguments...) {
  return C_SUCCESS;
}

C_Status Checked(const std::function<void()>& work) {
  try {
    work();
    return C_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
    return C_ERROR;
  }
}

template <typename Work>
void WithType(C_DataType type, Work work) {
  switch (type) {
    case BOOL:
    case UINT8: return work(uint8_t());
    case INT8: return work(int8_t());
    case INT32: return work(int32_t());
    case INT64: return work(int64_t());
    case FLOAT16: return work(phi::dtype::float16());
    case BFLOAT16: return work(phi::dtype::bfloat16());
    case FLOAT32: return work(float());
    case FLOAT64: return work(double());
    default: throw std::runtime_error("The test device does not know this type");
  }
}

size_t BytesOf(size_t count, C_DataType type) {
  WithType(type, [&](auto element) { count *= sizeof element; });
  return count;
}

// Reduces `count` elements in the order of the ranks, and keeps `kept` of them from `first` on.
C_Status Reduce(void* own, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm group,
                void* result, size_t first, size_t kept) {
  return Checked([&] {
    WithType(type, [&](auto element) {
      using T = decltype(element);
      std::vector<T> all(count * group->size);
      group->AllGather(own, all.data(), count * sizeof(T));
      for (size_t index = first; index < first + kept; ++index) {
        T value = all[index];
        for (int rank = 1; rank < group->size; ++rank) {
          const T other = all[rank * count + index];
          if (op == MAX) value = std::max(value, other);
          if (op == MIN) value = std::min(value, other);
          if (op == PRODUCT) value = value * other;
          if (op == SUM || op == AVG) value = value + other;
        }
        static_cast<T*>(result)[index - first] = op == AVG ? T(value / T(group->size)) : value;
      }
    });
  });
}

void AddDevices(C_DeviceInterface* api) {
  api->initialize = [] { return Checked(testdevice::StartDriver); };
  api->finalize = Nothing;
  api->init_device = api->deinit_device = api->synchronize_device = Nothing;
  api->set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  api->get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  api->get_device_count = [](size_t* count) { return *count = testdevice::Count(), C_SUCCESS; };
  api->get_device_list = [](size_t* devices) {
    for (int index = 0; index < testdevice::Count(); ++index) devices[index] = index;
    return C_SUCCESS;
  };
}

// All work is done by the time that a call returns, so there is never anything to wait for.
void AddStreams(C_DeviceInterface* api) {
  static char handle;
  api->create_stream = [](C_Device, C_Stream* out) { return *out = C_Stream(&handle), C_SUCCESS; };
  api->create_event = [](C_Device, C_Event* out) { return *out = C_Event(&handle), C_SUCCESS; };
  api->destroy_stream = api->query_stream = api->synchronize_stream = Nothing;
  api->destroy_event = api->query_event = api->synchronize_event = Nothing;
  api->record_event = api->stream_wait_event = Nothing;
}

C_Status CopyToHost(void* to, const void* from, size_t size) {
  testdevice::CountCopyToHost(size);
  return std::memmove(to, from, size), C_SUCCESS;
}

void AddMemory(C_DeviceInterface* api) {
  api->device_memory_allocate = api->host_memory_allocate = [](C_Device, void** out, size_t size) {
    *out = testdevice::DriverWorks() ? std::malloc(size) : nullptr;
    return *out ? C_SUCCESS : C_ERROR;
  };
  api->device_memory_deallocate = api->host_memory_deallocate = [](C_Device, void* data, size_t) {
    return std::free(data), C_SUCCESS;
  };
  api->memory_copy_h2d = api->memory_copy_d2d =
      [](C_Device, void* to, const void* from, size_t size) {
        return std::memmove(to, from, size), C_SUCCESS;
      };
  api->async_memory_copy_h2d = api->async_memory_copy_d2d =
      [](C_Device, C_Stream, void* to, const void* from, size_t size) {
        return std::memmove(to, from, size), C_SUCCESS;
      };
  api->memory_copy_d2h = [](C_Device, void* to, const void* from, size_t size) {
    return CopyToHost(to, from, size);
  };
  api->async_memory_copy_d2h = [](C_Device, C_Stream, void* to, const void* from, size_t size) {
    return CopyToHost(to, from, size);
  };
  api->device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = testdevice::Bytes(), C_SUCCESS;
  };
  api->device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
}

void AddCollectives(C_DeviceInterface* api) {
  api->xccl_get_unique_id_size = [](size_t* size) { return *size = kIdBytes, C_SUCCESS; };
  api->xccl_get_unique_id = [](C_CCLRootId* id) {
    std::strncpy(static_cast<char*>(id->data), Mailbox::NewGroup().c_str(), kIdBytes);
    return C_SUCCESS;
  };
  api->xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* group) {
    return *group = new C_CCLComm_st(static_cast<char*>(id->data), rank, size), C_SUCCESS;
  };
  api->xccl_destroy_comm = [](C_CCLComm group) { return delete group, C_SUCCESS; };

  api->xccl_all_reduce = [](void* own, void* result, size_t count, C_DataType type,
                            C_CCLReduceOp op, C_CCLComm group, C_Stream) {
    return Reduce(own, count, type, op, group, result, 0, count);
  };
  api->xccl_reduce = [](void* own, void* result, size_t count, C_DataType type, C_CCLReduceOp op,
                        size_t root, C_CCLComm group, C_Stream) {
    return Reduce(own, count, type, op, group, result, 0, group->rank == int(root) ? count : 0);
  };
  api->xccl_reduce_scatter = [](void* own, void* result, size_t count, C_DataType type,
                                C_CCLReduceOp op, C_CCLComm group, C_Stream) {
    return Reduce(own, count * group->size, type, op, group, result, count * group->rank, count);
  };
  api->xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm group,
                           C_Stream) {
    return Checked([&] { group->Broadcast(root, data, BytesOf(count, type)); });
  };
  api->xccl_all_gather = [](void* own, void* all, size_t count, C_DataType type, C_CCLComm group,
                            C_Stream) {
    return Checked([&] { group->AllGather(own, all, BytesOf(count, type)); });
  };
  api->xccl_send = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm group,
                      C_Stream) {
    return Checked([&] { group->Send(peer, data, BytesOf(count, type)); });
  };

  // Within a group call, receives wait until its sends are out.
  api->xccl_recv = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm group,
                      C_Stream) {
    auto receive = [=] { group->Receive(peer, data, BytesOf(count, type)); };
    if (!open_groups) return Checked(receive);
    return receives_of_the_group.push_back(receive), C_SUCCESS;
  };
  api->xccl_group_start = [] { return ++open_groups, C_SUCCESS; };
  api->xccl_group_end = [] {
    if (--open_groups) return C_SUCCESS;
    return Checked([] {
      for (auto& receive : std::exchange(receives_of_the_group, {})) receive();
    });
  };
}

}  // namespace

extern "C" size_t BytesToHost() { return testdevice::bytes_to_host; }
extern "C" size_t CopiesToHost() { return testdevice::copies_to_host; }

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(testdevice::kType);
  params->sub_device_type = const_cast<char*>("host");
  std::memset(params->interface, 0, sizeof(C_DeviceInterface));
  for (auto add : {AddDevices, AddStreams, AddMemory, AddCollectives}) add(params->interface);
}
