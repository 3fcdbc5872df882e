// The fixtures of the conformance suite, which every link and channel must pass.
#pragma once

#include "support/fixture.hpp"

namespace manyworld::test {

/// Runs on every route.
class Conformance : public RouteTest {};

/// Runs on every route twice, with small payloads offered and with them inline. It is for order,
/// credits and cancelling, where a payload's way of travelling could make a difference.
class Matching : public RouteTest {};

}  // namespace manyworld::test
