#include "tensorway/mesh/batch.h"

#include <algorithm>

#include "wire_lists.h"

namespace tensorway::mesh {

std::vector<std::uint32_t> RankSet::ranks() const {
  std::vector<std::uint32_t> all;
  for (RankSet rest = *this; rest.mask != 0; rest.mask &= rest.mask - 1) all.push_back(rest.lowest());
  return all;
}

RankMask mask_on(const RanksByHost& ranks, std::uint32_t host) {
  const auto found = std::ranges::lower_bound(ranks, host, {}, &RankSet::host);
  return found != ranks.end() && found->host == host ? found->mask : 0;
}

BatchHeader BatchHeader::read(Bytes bytes) {
  WireReader in(bytes);
  BatchHeader header{in.get<BatchId>(),
                     in.get<StreamId>(),
                     in.get<BatchId>(),
                     {in.get<std::uint32_t>(), in.get<RankMask>()},
                     get_all<std::vector<BatchId>>(in),
                     get_all<std::vector<RankMask>>(in),
                     get_all<std::vector<RankMask>>(in)};
  if (header.previous.empty() || std::popcount(header.targets.mask) != std::ssize(header.previous))
    throw InvalidMessage("a batch has a malformed list of ranks");
  return header;
}

std::string BatchHeader::write() const {
  WireWriter out;
  out.put(batch).put(stream).put(oldest_unanswered).put(targets.host).put(targets.mask);
  for (const auto* list : {&previous, &meshes, &constants}) put_all(out, *list);
  return std::string(chars_of(out.bytes()));
}

BatchHeader BatchHeader::for_rank(std::uint32_t rank) const {
  const RankMask bit = targets.bit_of(rank);
  const BatchId before = previous.at(std::popcount(targets.mask & (bit - 1)));
  return {batch, stream, oldest_unanswered, {targets.host, bit}, {before}, {}, constants};
}

Answer Answer::read(Bytes bytes) {
  WireReader in(bytes);
  Answer answer{in.get<BatchId>(), {in.get<std::uint32_t>(), in.get<RankMask>()}};
  while (!in.rest().empty()) {
    Report report{in.get<std::uint64_t>(), in.get<Report::Kind>(), in.get_text()};
    if (report.kind > Report::Kind::kValue) throw InvalidMessage("an answer has an unknown kind of report");
    answer.reports.emplace(std::move(report), in.get<RankMask>());
  }
  return answer;
}

std::string Answer::write() const {
  WireWriter out;
  out.put(batch).put(ranks.host).put(ranks.mask);
  for (const auto& [report, mask] : reports)
    out.put(report.command).put(report.kind).put_text(report.data).put(mask);
  return std::string(chars_of(out.bytes()));
}

void Answer::merge(const Answer& other) {
  ranks.mask |= other.ranks.mask;
  for (const auto& [report, mask] : other.reports) reports[report] |= mask;
}

}  // namespace tensorway::mesh
