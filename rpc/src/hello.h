#pragma once

#include "protocol.h"

namespace tensorway::rpc::detail {

/// What each end of an agents' pipe says first. The dialler does so at once, and the other once it has
/// admitted the dialler. The name is the pipe's.
struct Hello {
  std::uint64_t incarnation = 0;
  /// The sender numbers its pipes upwards. This is this one's number, and that of the oldest which it may
  /// still have to the receiver.
  std::uint64_t pipe = 0;
  std::uint64_t oldest_pipe = 0;
  WorkerId id = 0;
  bool open_group = false;
  std::string url;

  [[nodiscard]] WireWriter write() const {
    WireWriter writer;
    writer.put(incarnation).put(pipe).put(oldest_pipe).put(id).put<std::uint8_t>(open_group ? 1 : 0);
    writer.put_text(url);
    return writer;
  }

  /// Throws `InvalidMessage`. Later versions may add fields.
  static Hello read(WireReader reader) {
    constexpr std::size_t kMaxUrlBytes = 1024;
    Hello hello{reader.get<std::uint64_t>(), reader.get<std::uint64_t>(),     reader.get<std::uint64_t>(),
                reader.get<WorkerId>(),      reader.get<std::uint8_t>() != 0, reader.get_text()};
    if (hello.incarnation == 0 || hello.oldest_pipe > hello.pipe || hello.url.size() > kMaxUrlBytes)
      throw InvalidMessage("its hello is malformed");
    return hello;
  }
};

}  // namespace tensorway::rpc::detail
