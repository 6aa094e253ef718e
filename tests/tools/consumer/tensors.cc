#include <ATen/ops/arange.h>
#include <tensorway/torch/tensors.h>

int main() {
  const at::Tensor sent = at::arange(6);
  tensorway::rpc::Message message;
  tensorway::rpc::attach_tensors(message, {&sent, 1});
  return tensorway::rpc::read_contents(message).tensors.at(0).equal(sent) ? 0 : 1;
}
