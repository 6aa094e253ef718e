#include "tensorway/mesh/command.h"

namespace tensorway::mesh {
namespace {

template <typename Items>
void put_all(WireWriter& out, const Items& items) {
  out.put(static_cast<std::uint32_t>(items.size()))
      .append(std::as_bytes(std::span(items.data(), items.size())));
}

template <typename Items>
Items get_all(WireReader& in) {
  Items items;
  for (auto left = in.get<std::uint32_t>(); left > 0; --left)
    items.push_back(in.get<typename Items::value_type>());
  return items;
}

}  // namespace

std::pair<CommandKind, WireReader> Command::next(WireReader& batch) {
  const auto kind = batch.get<CommandKind>();
  if (kind >= CommandKind::kEnd) throw InvalidMessage("a batch has an unknown command");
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

NDSlice read_slice(WireReader in) {
  return NDSlice{in.get<std::int64_t>(), get_all<NDSlice::Ints>(in), get_all<NDSlice::Ints>(in)};
}

}  // namespace tensorway::mesh
