// What the test devices of both frameworks share: a count, a driver, and messages between ranks.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>

namespace testdevice {

constexpr char kType[] = "testdevice";
constexpr char kName[] = "test device in host memory";

inline std::string Setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

inline int Count() { return std::stoi(Setting("TESTDEVICE_COUNT", "16")); }
inline size_t Bytes() { return std::stoul(Setting("TESTDEVICE_GIB", "64")) << 30; }

// A real driver does not survive a fork. TESTDEVICE_DRIVER makes this one alike, from the import
// on: `thread` shows itself by a thread, as CUDA's does, and `silent` gives no sign.
inline pid_t driver_process = 0;

inline void StartDriver() {
  const std::string kind = Setting("TESTDEVICE_DRIVER", "");
  if (!kind.empty()) driver_process = getpid();
  if (kind == "thread") std::thread([] { while (true) pause(); }).detach();
}

inline bool DriverWorks() { return !driver_process || driver_process == getpid(); }

// What a real device would have sent to the host: not the copies that our kernels make to compute.
inline std::atomic<size_t> bytes_to_host = 0, copies_to_host = 0;

inline void CountCopyToHost(size_t bytes) { bytes_to_host += bytes, ++copies_to_host; }

// Each message is a file in the temporary folder, so a send never waits for its receiver.
class Mailbox {
 public:
  Mailbox(std::string group, int rank, int size) : rank(rank), size(size), group_(group) {}

  void Send(int peer, const void* data, size_t bytes) {
    const std::string path = Path(rank, peer, sent_[peer]++);
    std::ofstream(path + ".new", std::ios::binary).write(static_cast<const char*>(data), bytes);
    std::filesystem::rename(path + ".new", path);
  }

  // A receive takes its turn when it is posted, and may be finished later.
  std::string Post(int peer) { return Path(peer, rank, received_[peer]++); }

  static void Finish(const std::string& path, void* data, size_t bytes) {
    for (int pause = 50; !std::filesystem::exists(path); pause = std::min(2 * pause, 2000)) {
      usleep(pause);
    }
    if (const size_t sent = std::filesystem::file_size(path); sent != bytes) {
      throw std::runtime_error("The test device got " + std::to_string(sent) +
                               " bytes for a buffer of " + std::to_string(bytes));
    }
    std::ifstream(path, std::ios::binary).read(static_cast<char*>(data), bytes);
    std::filesystem::remove(path);
  }

  void Receive(int peer, void* data, size_t bytes) { Finish(Post(peer), data, bytes); }

  void Broadcast(int root, void* data, size_t bytes) {
    if (rank != root) return Receive(root, data, bytes);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != root) Send(peer, data, bytes);
    }
  }

  void AllGather(const void* own, void* all, size_t bytes) {
    for (int peer = 0; peer < size; ++peer) Send(peer, own, bytes);
    for (int peer = 0; peer < size; ++peer) {
      Receive(peer, static_cast<char*>(all) + peer * bytes, bytes);
    }
  }

  static std::string NewGroup() {
    std::random_device random;
    return std::to_string(random()) + "." + std::to_string(random());
  }

  const int rank, size;

 private:
  std::string Path(int from, int to, int turn) const {
    return std::filesystem::temp_directory_path() /
           ("message-" + group_ + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
            std::to_string(turn));
  }

  const std::string group_;
  std::map<int, int> sent_, received_;
};

}  // namespace testdevice
