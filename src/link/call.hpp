// The start of every outgoing connection: find the records, try each, and prove the token.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "link/exchange.hpp"
#include "link/lookup.hpp"

namespace manyworld::detail {

struct Callee {
  Address address{};
  /// In place of the address.
  std::optional<Lookup> lookup{};
  std::optional<Token> token{};
  /// For each step.
  Duration timeout{};
  /// The last listing that was found, which is kept from call to call for when the lookup fails.
  std::shared_ptr<Resolution> last_listing{};
};

/// For the control thread only. Dropping it gives the attempt up.
class Call : public Exchange {
 public:
  Call(ControlLoop& loop, Resolver& resolver, Callee callee);

  void start();

 protected:
  /// A record has answered, and has proved the token if there is one. It may come again for the
  /// next record, and then the conversation starts afresh.
  virtual void on_reached() = 0;
  /// Any note but a refusal.
  virtual void on_answer(Note note) = 0;
  /// The end. A failure that is not the peer's refusal has the code `not_yet`.
  virtual void on_given_up(const Refusal& refusal) = 0;

  /// Sends a note, and allows the usual time for the answer.
  bool ask(const Note& note);
  void refused(Refusal refusal);
  /// The manager that the listing named, or 0.
  [[nodiscard]] std::uint64_t wanted_manager() const noexcept { return records_.manager; }

 private:
  void look_up();
  void on_resolved(const Resolution& resolution);
  void try_next();
  /// `text`, and for a listing, which of its addresses that is about.
  [[nodiscard]] std::string located(const std::string& text) const;

  void on_connected() override;
  void on_note(Note note) override;
  void on_unproven(const Note& note) override;
  void on_failure(const std::string& reason) override;

  Resolver& resolver_;
  Callee callee_;
  std::shared_ptr<Resolver::Reply> reply_;
  std::optional<Timer> second_look_;
  bool resolved_ = false;
  Resolution records_;
  std::size_t next_ = 0;
  Refusal failure_;
  std::string nonce_;
  bool reached_ = false;
};

}  // namespace manyworld::detail
