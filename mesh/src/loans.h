#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <condition_variable>
#include <map>
#include <mutex>

namespace tensorway::mesh {

/// The tensors that a worker's streams have lent to each other. Any thread may use it. Each method takes the
/// caller's device stream, if it has one.
class Loans {
 public:
  using OnDevice = const std::optional<c10::Stream>&;

  /// An undefined tensor is poison.
  void lend(std::uint64_t number, at::Tensor tensor, OnDevice stream) {
    update(number, [&](Loan& loan) {
      loan.tensor = std::move(tensor);
      loan.lent = record(stream);
    });
  }

  /// Waits for `lend`.
  at::Tensor borrow(std::uint64_t number, OnDevice stream) {
    std::unique_lock lock(mutex_);
    const Loan& loan = loans_[number];
    changed_.wait(lock, [&] { return loan.tensor.has_value(); });
    if (stream) loan.lent->block(*stream);
    return *loan.tensor;
  }

  /// The borrower has used it up to here.
  void mark(std::uint64_t number, std::uint64_t mark, OnDevice stream) {
    update(number, [&](Loan& loan) {
      loan.mark = std::max(loan.mark, mark);
      loan.used = record(stream);
    });
  }

  /// Waits for that mark, and ends the loan.
  void reclaim(std::uint64_t number, std::uint64_t mark, OnDevice stream) {
    decltype(loans_)::node_type ended;
    std::unique_lock lock(mutex_);
    const Loan& loan = loans_[number];
    changed_.wait(lock, [&] { return loan.mark >= mark; });
    if (loan.used) loan.used->block(*stream);
    ended = loans_.extract(number);
  }

 private:
  struct Loan {
    std::optional<at::Tensor> tensor;
    std::uint64_t mark = 0;
    std::optional<c10::Event> lent;
    std::optional<c10::Event> used;
  };

  static std::optional<c10::Event> record(OnDevice stream) {
    if (!stream) return std::nullopt;
    c10::Event event(stream->device_type());
    event.record(*stream);
    return event;
  }

  template <typename Change>
  void update(std::uint64_t number, Change change) {
    const std::lock_guard lock(mutex_);
    change(loans_[number]);
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, Loan> loans_;
};

}  // namespace tensorway::mesh
