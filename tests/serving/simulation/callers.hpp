// Callers: the simulated program, which submits, converses, reads and gives up.
#pragma once

#include "serving/simulation/leader.hpp"

namespace manyworld::serving::sim {

class Callers {
 public:
  /// Spreads its work over the plan's length.
  Callers(Scene& scene, SimulatedLeader& leader);

 private:
  RequestRecord draw_request(const std::string& model);
  void submit(RequestRecord record, SimulatedLeader::Caller caller, Id id);
  void generate(const std::string& model);
  void converse(const std::string& model);
  /// Submits some of its steps at once, and goes on when the last of those has ended.
  void take_steps(Id conversation, int left);

  Scene& scene_;
  SimulatedLeader& leader_;
};

}  // namespace manyworld::serving::sim
