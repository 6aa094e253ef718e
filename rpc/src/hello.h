#pragma once

#include "protocol.h"

namespace tensorway::rpc::detail {

inline constexpr std::size_t kMaxUrlBytes = 1024;

/// The first message in each direction of a pipe between agents. The dialler sends it at once, and the
/// acceptor once it has admitted the dialler. The worker's name comes from the pipe's handshake.
struct Hello {
  std::uint64_t incarnation = 0;
  /// The sender numbers its pipes upwards. `pipe` is the number of this one. `oldest_pipe` is the lowest
  /// number that it may still have open to the receiver, who can therefore close any older ones.
  std::uint64_t pipe = 0;
  std::uint64_t oldest_pipe = 0;
  WorkerId id = 0;
  bool open_group = false;
  std::string url;
  /// `Seniority::since`.
  std::uint64_t since = 0;
  /// The sender is leaving its open group, as after a `kLeave`.
  bool leaving = false;

  [[nodiscard]] WireWriter write() const {
    WireWriter writer;
    writer.put(incarnation).put(pipe).put(oldest_pipe).put(id).put<std::uint8_t>(open_group ? 1 : 0);
    writer.put_text(url).put(since).put<std::uint8_t>(leaving ? 1 : 0);
    return writer;
  }

  /// Throws `InvalidMessage`. Later versions may add fields.
  static Hello read(WireReader reader) {
    Hello hello{reader.get<std::uint64_t>(), reader.get<std::uint64_t>(),     reader.get<std::uint64_t>(),
                reader.get<WorkerId>(),      reader.get<std::uint8_t>() != 0, reader.get_text(),
                reader.get<std::uint64_t>(), reader.get<std::uint8_t>() != 0};
    if (hello.incarnation == 0 || hello.oldest_pipe > hello.pipe || hello.url.size() > kMaxUrlBytes)
      throw InvalidMessage("its hello is malformed");
    return hello;
  }
};

}  // namespace tensorway::rpc::detail
