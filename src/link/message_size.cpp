// The sizes of a message that have limits, and the error text for exceeding one.
#include "link/message_size.hpp"

#include "core/text.hpp"

namespace manyworld::detail {

std::string describe_excess(const MessageSize& size, const MessageSize& limits,
                            std::string_view whose) {
  struct Measure {
    std::size_t MessageSize::*field;
    std::string_view unit;
    std::string_view option;
  };
  for (const auto& [field, unit, option] :
       {Measure{&MessageSize::bytes, "bytes", "max_message_bytes"},
        Measure{&MessageSize::tensors, "tensors", "max_tensors"},
        Measure{&MessageSize::dimensions, "dimensions in one tensor", "max_dimensions"},
        Measure{&MessageSize::metadata_bytes, "bytes of metadata", "max_metadata_bytes"}}) {
    if (size.*field <= limits.*field) continue;
    return cat("the message has ", size.*field, " ", unit, ", and ", whose, " ", option, " is ",
               limits.*field);
  }
  return {};
}

}  // namespace manyworld::detail
