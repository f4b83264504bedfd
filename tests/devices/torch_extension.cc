// The test device's collectives for Torch, and the Python extension that holds all of it.
#include <ATen/ops/empty.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch_runtime.h"

namespace testdevice {

using Tensors = std::vector<Tensor>;
using Pending = c10::intrusive_ptr<c10d::Work>;

// All but a receive is done at once. A receive ends in `wait`, after its rank's sends are out.
class Work : public c10d::Work {
 public:
  explicit Work(std::function<void()> rest = {}) : rest_(rest) {}
  bool wait(std::chrono::milliseconds) override {
    if (rest_) std::exchange(rest_, {})();
    return true;
  }
  bool isCompleted() override { return !rest_; }

 private:
  std::function<void()> rest_;
};

// DDP takes the result of its all-reduce from a future.
class Reduction : public Work {
 public:
  explicit Reduction(Tensors result) : result_(result) {}
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result_);
    return future;
  }

 private:
  Tensors result_;
};

class Collectives : public c10d::Backend {
 public:
  Collectives(std::string group, int rank, int size) : Backend(rank, size), mail_(group, rank, size) {}
  const std::string getBackendName() const override { return "testccl"; }

  Pending broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    mail_.Broadcast(options.rootRank, Own(tensors[0]).data_ptr(), tensors[0].nbytes());
    return Done();
  }
  Pending allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    Own(tensors[0]).copy_(Reduced(tensors[0], options.reduceOp));
    return c10::make_intrusive<Reduction>(tensors);
  }
  Pending barrier(const c10d::BarrierOptions&) override {
    char nothing = 0;
    for (int root = 0; root < size_; ++root) mail_.Broadcast(root, &nothing, 1);
    return Done();
  }
  Pending allgather(std::vector<Tensors>& all, Tensors& own, const c10d::AllgatherOptions&) override {
    const Tensor gathered = Gathered(own[0]);
    for (int rank = 0; rank < size_; ++rank) Own(all[0][rank]).copy_(gathered[rank]);
    return Done();
  }
  Pending scatter(Tensors& own, std::vector<Tensors>& all, const c10d::ScatterOptions& options) override {
    for (int peer = 0; rank_ == options.rootRank && peer < size_; ++peer) {
      mail_.Send(peer, Own(all[0][peer]).data_ptr(), all[0][peer].nbytes());
    }
    mail_.Receive(options.rootRank, Own(own[0]).data_ptr(), own[0].nbytes());
    return Done();
  }
  Pending _allgather_base(Tensor& all, Tensor& own, const c10d::AllgatherOptions&) override {
    Own(all).copy_(Gathered(own).view(all.sizes()));
    return Done();
  }
  Pending _reduce_scatter_base(Tensor& part, Tensor& own,
                               const c10d::ReduceScatterOptions& options) override {
    Own(part).copy_(Reduced(own, options.reduceOp).view({size_, -1})[rank_].view(part.sizes()));
    return Done();
  }
  Pending allgather_into_tensor_coalesced(Tensors& all, Tensors& own,
                                          const c10d::AllgatherOptions& options) override {
    for (size_t each = 0; each < own.size(); ++each) _allgather_base(all[each], own[each], options);
    return Done();
  }
  Pending reduce_scatter_tensor_coalesced(Tensors& parts, Tensors& own,
                                          const c10d::ReduceScatterOptions& options) override {
    for (size_t each = 0; each < own.size(); ++each) {
      _reduce_scatter_base(parts[each], own[each], options);
    }
    return Done();
  }
  Pending alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows, const c10d::AllToAllOptions&) override {
    const Tensors sent = Parts(input, input_rows), received = Parts(output, output_rows);
    for (int peer = 0; peer < size_; ++peer) {
      mail_.Send(peer, sent[peer].data_ptr(), sent[peer].nbytes());
    }
    for (int peer = 0; peer < size_; ++peer) {
      mail_.Receive(peer, received[peer].data_ptr(), received[peer].nbytes());
    }
    return Done();
  }
  Pending send(Tensors& tensors, int peer, int) override {
    mail_.Send(peer, Own(tensors[0]).data_ptr(), tensors[0].nbytes());
    return Done();
  }
  Pending recv(Tensors& tensors, int peer, int) override {
    return c10::make_intrusive<Work>([path = mail_.Post(peer), tensor = tensors[0]] {
      Mailbox::Finish(path, Own(tensor).data_ptr(), tensor.nbytes());
    });
  }

 private:
  static Pending Done() { return c10::make_intrusive<Work>(); }

  // NCCL asks the same of a tensor.
  static Tensor Own(const Tensor& tensor) {
    TORCH_CHECK(tensor.device() == at::Device(kDevice, current_device), "A collective on device ",
                int(current_device), " got a tensor on ", tensor.device());
    TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "A collective needs a dense tensor");
    return OnHost(tensor);
  }

  Tensors Parts(const Tensor& tensor, const std::vector<int64_t>& rows) {
    return rows.empty() ? Own(tensor).chunk(size_) : Own(tensor).split_with_sizes(rows);
  }

  Tensor Gathered(const Tensor& tensor) {
    const Tensor own = Own(tensor).contiguous();
    const Tensor all = own.unsqueeze(0).repeat_interleave(size_, 0);
    mail_.AllGather(own.data_ptr(), all.data_ptr(), own.nbytes());
    return all;
  }

  Tensor Reduced(const Tensor& tensor, const c10d::ReduceOp& op) {
    const Tensor all = Gathered(tensor);
    if (op == c10d::ReduceOp::SUM) return all.sum(0);
    if (op == c10d::ReduceOp::PREMUL_SUM) {
      const auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
      return all.mul(factor->double_factor).sum(0);
    }
    if (op == c10d::ReduceOp::AVG) return all.mean(0);
    if (op == c10d::ReduceOp::MAX) return all.amax(0);
    TORCH_CHECK(op == c10d::ReduceOp::MIN, "The test device lacks this reduction");
    return all.amin(0);
  }

  Mailbox mail_;
};

PYBIND11_MODULE(_testdevice, module) {
  StartDriver();
  c10::SetAllocator(kDevice, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  module.attr("NAME") = kName;
  module.def("device_count", Count);
  module.def("memory", Bytes);
  module.def("reserved", [](int index) { return reserved.at(index).load(); });
  module.def("sent_to_host", [] { return std::pair(bytes_to_host.load(), copies_to_host.load()); });
  module.def("current_device", [] { return int(current_device); });
  module.def("set_device", [](int index) { current_device = index; });
  module.def("generator", GeneratorOf);
  module.def("new_group", Mailbox::NewGroup);
  module.def("collectives", [](std::string group, int rank, int size) {
    return c10::intrusive_ptr<c10d::Backend>(c10::make_intrusive<Collectives>(group, rank, size));
  });
}

}  // namespace testdevice
