// Short programs in which any one operation may fail for lack of memory or of a thread.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/fixture.hpp"

namespace manyworld::test {

/// The operations of one run, and what each must deliver if it succeeds.
class Operations {
 public:
  /// With room for all, so that adding one allocates nothing.
  Operations();

  void add(Work<void> work);
  void add(Work<Message> work);

  /// Waits until all have ended or one has failed. After a failure its partners may rightly wait
  /// for ever, so the rest are cancelled. Fails the test unless all end.
  void finish();
  [[nodiscard]] std::vector<Error> errors() const;
  /// In the order in which their receives were added.
  [[nodiscard]] std::vector<Message> messages() const;

 private:
  template <class T>
  struct Entry {
    Work<T> work;
    std::optional<Result<T>> result;
  };

  /// Takes the results that are there. Returns how many operations have not ended.
  std::size_t collect();

  std::vector<Entry<void>> plain_;
  std::vector<Entry<Message>> receives_;
  bool failed_ = false;
};

/// Where a scenario joins its worlds. Both managers are also in a world that must not be disturbed.
struct Stage {
  WorldManager& host;
  WorldManager& member;
  WorldOptions options;
};

/// It is made, and checked, while nothing is being failed.
class Scenario {
 public:
  virtual ~Scenario() = default;

  /// Only the library allocates here.
  virtual void start(Operations& operations) = 0;
  /// Whatever has succeeded must be right.
  virtual void check(const Operations& operations) = 0;
};

struct ScenarioCase {
  std::string name;
  std::function<std::unique_ptr<Scenario>(const Stage&)> make;
};

std::vector<ScenarioCase> every_scenario();

}  // namespace manyworld::test
