#include "tensorway/torch/operators.h"

#include <ATen/Parallel.h>
#include <ATen/core/jit_type.h>

#include <array>
#include <utility>

#include "binding.h"
#include "tensorway/torch/tensors.h"
#include "wire.h"

namespace tensorway::rpc {
namespace {

using c10::IValue;

enum class Tag : std::uint8_t {
  kNone,
  kTensor,
  kBool,
  kInt,
  kFloat,
  kComplex,
  kString,
  kDevice,
  kList,
  kEnd
};

/// Before a list is entered, with the number of those around it.
void check_nesting(std::size_t depth, std::size_t max_nesting) {
  if (depth < max_nesting) return;
  throw InvalidMessage("lists are nested deeper than the limit of " + std::to_string(max_nesting) +
                       " (max_nesting)");
}

/// Writes values into a message's payload, and their tensors beside it.
class ValueWriter : public wire::Writer {
 public:
  ValueWriter(Message& message, std::size_t max_nesting)
      : Writer(message.payload), message_(message), max_nesting_(max_nesting) {}

  // NOLINTNEXTLINE(misc-no-recursion): bounded by max_nesting
  void put_value(const IValue& value, std::size_t depth = 0) {
    if (value.isTensor()) {
      put(Tag::kTensor);
      tensors_.push_back(value.toTensor());
    } else if (value.isNone()) {
      put(Tag::kNone);
    } else if (value.isBool()) {
      put(Tag::kBool);
      put(value.toBool());
    } else if (value.isInt()) {
      put(Tag::kInt);
      put(value.toInt());
    } else if (value.isDouble()) {
      put(Tag::kFloat);
      put(value.toDouble());
    } else if (value.isComplexDouble()) {
      put(Tag::kComplex);
      put(value.toComplexDouble().real());
      put(value.toComplexDouble().imag());
    } else if (value.isString()) {
      put(Tag::kString);
      put_text(value.toStringView());
    } else if (value.isDevice()) {
      put(Tag::kDevice);
      put_text(value.toDevice().str());
    } else if (value.isList()) {
      check_nesting(depth, max_nesting_);
      put(Tag::kList);
      put_count(value.toListRef().size());
      for (const IValue& item : value.toListRef()) put_value(item, depth + 1);
    } else {
      throw InvalidArgument("cannot send an operator's argument or result of type " + value.type()->str());
    }
  }

  void finish() { attach_tensors(message_, tensors_); }

 private:
  Message& message_;
  const std::size_t max_nesting_;
  c10::SmallVector<at::Tensor, 4> tensors_;
};

class ValueReader : public wire::Reader {
 public:
  ValueReader(Contents contents, std::size_t max_nesting)
      : Reader(contents.payload), tensors_(std::move(contents.tensors)), max_nesting_(max_nesting) {}

  // NOLINTNEXTLINE(misc-no-recursion): bounded by max_nesting
  IValue get_value(std::size_t depth = 0) {
    switch (get_below(Tag::kEnd)) {
      case Tag::kTensor:
        wire::require(used_ < tensors_.size(), "a tensor is missing");
        return std::move(tensors_[used_++]);
      case Tag::kBool:
        return get<bool>();
      case Tag::kInt:
        return get<std::int64_t>();
      case Tag::kFloat:
        return get<double>();
      case Tag::kComplex:
        return c10::complex<double>{get<double>(), get<double>()};
      case Tag::kString:
        return std::string(get_text());
      case Tag::kDevice:
        return get_device();
      case Tag::kList: {
        check_nesting(depth, max_nesting_);
        c10::impl::GenericList list(c10::AnyType::get());
        for (std::size_t left = get_count(); left > 0; --left) list.push_back(get_value(depth + 1));
        return list;
      }
      default:
        return {};
    }
  }

  decltype(Argument::value) get_argument() {
    switch (get<std::uint8_t>()) {
      case 0:
        return get_value();
      case 1:
        return get_below(c10::ScalarType::Undefined);
      case 2:
        return get_below(c10::Layout::NumOptions);
      case 3:
        return get_below(c10::MemoryFormat::NumOptions);
      default:
        throw InvalidMessage("malformed message: an argument is of an unknown kind");
    }
  }

 private:
  c10::Device get_device() {
    try {
      return {std::string(get_text())};
    } catch (const c10::Error& error) {
      throw InvalidMessage(std::string("malformed message: ") + error.what_without_backtrace());
    }
  }

  std::vector<at::Tensor> tensors_;
  const std::size_t max_nesting_;
  std::size_t used_ = 0;
};

/// A class of errors that Python shows as an exception type of its own.
struct ErrorClass {
  bool (*holds)(const c10::Error* error);
  void (*raise)(const std::string& text);
};

template <typename Class>
constexpr ErrorClass kErrorClass{
    [](const c10::Error* error) { return dynamic_cast<const Class*>(error) != nullptr; },
    [](const std::string& text) {
      throw Class(c10::SourceLocation{"", "", 0}, text);
    }};

/// A response starts with 0 for results, or with one more than an index into this list.
constexpr std::array kErrorClasses{kErrorClass<c10::IndexError>,  kErrorClass<c10::ValueError>,
                                   kErrorClass<c10::TypeError>,   kErrorClass<c10::NotImplementedError>,
                                   kErrorClass<c10::LinAlgError>, kErrorClass<c10::OutOfMemoryError>,
                                   kErrorClass<c10::Error>};

OperatorCall read_call(const Message& request, std::size_t max_nesting) {
  ValueReader in(read_contents(request), max_nesting);
  OperatorCall call{.name = std::string(in.get_text())};
  call.arguments.resize(in.get_count());
  for (Argument& argument : call.arguments) {
    argument.keyword = in.get_text();
    argument.value = in.get_argument();
  }
  in.expect_end();
  return call;
}

}  // namespace

Message operator_request(const OperatorCall& call, std::size_t max_nesting) {
  Message request{.type = MessageType::SCRIPT_CALL};
  request.payload.reserve(256);
  ValueWriter out(request, max_nesting);
  out.put_text(call.name);
  out.put_count(call.arguments.size());
  for (const Argument& argument : call.arguments) {
    out.put_text(argument.keyword);
    out.put(static_cast<std::uint8_t>(argument.value.index()));
    std::visit(
        [&]<typename Value>(const Value& value) {
          if constexpr (std::is_enum_v<Value>) {
            out.put(value);
          } else {
            out.put_value(value);
          }
        },
        argument.value);
  }
  out.finish();
  return request;
}

Message run_operator(const Message& request, std::size_t max_nesting) {
  // MKL reads its number of threads from a setting of the calling thread.
  at::internal::lazy_init_num_threads();
  auto [op, stack] = detail::bind(read_call(request, max_nesting));
  Message response{.type = MessageType::SCRIPT_RET};
  ValueWriter out(response, max_nesting);
  try {
    op.callBoxed(stack);
    out.put<std::uint8_t>(0);
    out.put_count(stack.size());
    for (const IValue& result : stack) out.put_value(result);
  } catch (const c10::Error& error) {
    const auto* found =
        std::ranges::find_if(kErrorClasses, [&](ErrorClass kind) { return kind.holds(&error); });
    response.payload.clear();
    out.put(static_cast<std::uint8_t>(found - kErrorClasses.begin() + 1));
    out.put_text(error.what_without_backtrace());
  }
  out.finish();
  return response;
}

void serve_operators(Agent& agent) {
  agent.handle(MessageType::SCRIPT_CALL, [max_nesting = agent.config().max_nesting](
                                             const Message& request, const WorkerInfo& /*caller*/) {
    // An operator may switch gradients or autocast, which must not reach the thread's next call.
    const c10::AutoGradMode grad_mode(c10::GradMode::is_enabled());
    const c10::impl::ForceDispatchKeyGuard dispatch_keys;
    return run_operator(request, max_nesting);
  });
}

bool operator_failed(const Message& response) { return !response.payload.starts_with('\0'); }

std::vector<IValue> operator_results(const Message& response, std::size_t max_nesting) {
  ValueReader in(read_contents(response), max_nesting);
  if (const std::size_t status = in.get<std::uint8_t>(); status != 0) {
    wire::require(status <= kErrorClasses.size(), "it holds an unknown class of error");
    kErrorClasses.at(status - 1).raise(std::string(in.get_text()));
  }
  std::vector<IValue> results(in.get_count());
  for (IValue& result : results) result = in.get_value();
  in.expect_end();
  return results;
}

}  // namespace tensorway::rpc
