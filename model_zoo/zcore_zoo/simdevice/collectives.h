// What the two ways of running a collective share: on gloo as it is, and on the strict device's queued backend.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "sim.h"

namespace sim {

struct Operand {
  at::Tensor memory;    // a host view of the device tensor
  at::Tensor at_start;  // what it held when the collective started
  at::Tensor staged;    // what gloo reads and writes
  bool written;
};

// One call, with host tensors in the place of the device's.
struct Collective {
  const std::string& name() const { return op.schema().name(); }
  c10::intrusive_ptr<c10d::Work> start() const;  // reads the operands, and hands them to gloo
  void land() const;                             // writes the results, once gloo has finished

  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<Operand> operands;
  std::vector<Lease> leases;
};

// A backend that queues its collectives on a stream, as NCCL does: see communicator.cpp.
class QueuedBackend : public c10d::Backend {
 public:
  using c10d::Backend::Backend;
  virtual c10::intrusive_ptr<c10d::ProcessGroup> carrier() = 0;  // the gloo group that moves the bytes
  virtual c10::intrusive_ptr<c10d::Work> enqueue(Collective collective, std::vector<at::Tensor> held,
                                                 std::vector<at::Tensor> outputs) = 0;
};

}  // namespace sim
