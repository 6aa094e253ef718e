#include "tensorway/mesh/command.h"

#include "wire_lists.h"

namespace tensorway::mesh {

std::pair<CommandKind, WireReader> Command::next(WireReader& batch) {
  const auto kind = batch.get<CommandKind>();
  if (kind >= CommandKind::kCount) throw InvalidMessage("a batch has an unknown command");
  return {kind, WireReader(batch.take(batch.get<std::uint64_t>()))};
}

Command Command::read(CommandKind kind, WireReader in) {
  Command command{kind, in.get<std::uint64_t>(), get_all<decltype(inputs)>(in), in.get<TensorId>()};
  command.seed = in.get<std::uint64_t>();
  for (auto left = in.get<std::uint32_t>(); left > 0; --left) {
    auto [layout, base] = rpc::detail::TensorLayout::read(in);
    command.effects.outputs.push_back({{std::move(layout), in.get<c10::DeviceType>()}, base});
  }
  command.effects.mutated = get_all<std::vector<std::uint32_t>>(in);
  command.argument = in.rest();
  return command;
}

void Command::write(WireWriter& batch, const Effects& effects) const {
  WireWriter out;
  out.put(number);
  put_all(out, inputs);
  out.put(first_output).put(seed).put(static_cast<std::uint32_t>(effects.outputs.size()));
  for (const Effects::Output& output : effects.outputs) {
    output.meta.write(out, output.base);
    out.put(output.meta.device);
  }
  put_all(out, effects.mutated);
  batch.put(kind)
      .put<std::uint64_t>(out.bytes().size() + argument.size())
      .append(out.bytes())
      .append(argument);
}

WireWriter write_slice(const NDSlice& ranks) {
  WireWriter out;
  out.put(ranks.offset());
  put_all(out, ranks.sizes());
  put_all(out, ranks.strides());
  return out;
}

NDSlice read_slice(WireReader& in) {
  return NDSlice{in.get<std::int64_t>(), get_all<NDSlice::Ints>(in), get_all<NDSlice::Ints>(in)};
}

TransferRoute TransferRoute::read(Bytes bytes) {
  WireReader in(bytes);
  TransferRoute route{read_slice(in), read_slice(in)};
  if (route.receivers.size() % route.sources.size() != 0)
    throw InvalidMessage("a transfer's receivers are not a multiple of its sources");
  return route;
}

WireWriter TransferRoute::write() const {
  WireWriter out = write_slice(sources);
  out.append(write_slice(receivers).bytes());
  return out;
}

}  // namespace tensorway::mesh
