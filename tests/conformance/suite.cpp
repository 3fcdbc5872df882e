// Instantiates the conformance suite for the routes of support/routes.cpp.
#include "conformance/suite.hpp"

namespace manyworld::test {

INSTANTIATE_TEST_SUITE_P(, Conformance, ::testing::ValuesIn(every_route()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Matching, ::testing::ValuesIn(every_route_offered_and_inline()),
                         ::testing::PrintToStringParamName());

}  // namespace manyworld::test
