#include "tensorway/torch/detail/operators.h"

#include <algorithm>
#include <array>

#include "codec/values.h"

namespace tensorway::rpc::detail {
namespace {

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

/// A response starts with `kReturned`, or with one more than an index into this list.
constexpr std::array kErrorClasses{kErrorClass<c10::IndexError>,  kErrorClass<c10::ValueError>,
                                   kErrorClass<c10::TypeError>,   kErrorClass<c10::NotImplementedError>,
                                   kErrorClass<c10::LinAlgError>, kErrorClass<c10::OutOfMemoryError>,
                                   kErrorClass<c10::Error>};

Argument::Value get_argument(ValueReader& in) {
  switch (in.get<std::uint8_t>()) {
    case 0:
      return in.get_value();
    case 1:
      return in.get_below(c10::ScalarType::Undefined);
    case 2:
      return in.get_below(c10::Layout::NumOptions);
    case 3:
      return in.get_below(c10::MemoryFormat::NumOptions);
    default:
      throw InvalidMessage("malformed message: an argument is of an unknown kind");
  }
}

}  // namespace

UnencodedMessage write_call(const NamedCall& call, std::size_t max_nesting) {
  UnencodedMessage request{.type = MessageType::SCRIPT_CALL};
  request.payload.reserve(256);
  ValueWriter out(request, max_nesting);
  out.put_text(call.name);
  out.put_count(call.arguments.size());
  for (const Argument& argument : call.arguments) {
    out.put_text(argument.keyword);
    out.put(static_cast<std::uint8_t>(argument.value.index()));
    std::visit(
        [&]<typename Given>(const Given& value) {
          if constexpr (std::is_enum_v<Given>) {
            out.put(value);
          } else {
            out.put_value(value);
          }
        },
        argument.value);
  }
  return request;
}

NamedCall read_call(DecodedMessage request, std::size_t max_nesting) {
  ValueReader in(std::move(request), max_nesting);
  NamedCall call{.name = std::string(in.get_text())};
  call.arguments.resize(in.get_count());
  for (Argument& argument : call.arguments) {
    argument.keyword = in.get_text();
    argument.value = get_argument(in);
  }
  in.expect_end();
  return call;
}

UnencodedMessage write_result(const c10::IValue& result, std::size_t max_nesting) {
  UnencodedMessage response{.type = MessageType::SCRIPT_RET, .payload = {kReturned}};
  ValueWriter(response, max_nesting).put_value(result);
  return response;
}

UnencodedMessage write_error(const c10::Error& error) {
  UnencodedMessage response{.type = MessageType::SCRIPT_RET};
  wire::Writer out(response.payload);
  const auto* found =
      std::ranges::find_if(kErrorClasses, [&](ErrorClass kind) { return kind.holds(&error); });
  out.put(static_cast<std::uint8_t>(found - kErrorClasses.begin() + 1));
  out.put_text(error.what_without_backtrace());
  return response;
}

c10::IValue read_result(DecodedMessage response, std::size_t max_nesting) {
  wire::require(response.type == MessageType::SCRIPT_RET, "it holds no result");
  ValueReader in(std::move(response), max_nesting);
  if (const std::size_t status = in.get<std::uint8_t>(); status != kReturned) {
    wire::require(status <= kErrorClasses.size(), "it holds an unknown class of error");
    kErrorClasses.at(status - 1).raise(std::string(in.get_text()));
  }
  c10::IValue result = in.get_value();
  in.expect_end();
  return result;
}

}  // namespace tensorway::rpc::detail
