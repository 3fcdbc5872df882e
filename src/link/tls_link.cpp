// The encrypted link: TLS records over a TCP link.
#include "link/tls_link.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>

#include "core/pages.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

class TlsLink final : public Link {
 public:
  TlsLink(std::unique_ptr<Link> tcp, std::unique_ptr<TlsSession> tls)
      // NOLINTNEXTLINE(modernize-make-unique): it would touch every page of an idle link's buffers.
      : tcp_(std::move(tcp)), tls_(std::move(tls)), plain_(new Record), gathered_(new Record) {
    tls_->stream_from([this](Bytes into) {
      const std::size_t count = take_records(into);
      partial_record_bytes_.store(partial_record_bytes() + count, std::memory_order_relaxed);
      return count;
    });
  }

  [[nodiscard]] Route route() const override { return Route::tcp; }

  void start(ControlLoop& loop, Job on_ready) override {
    loop_ = &loop;
    on_ready_ = on_ready;
    tcp_->start(loop, std::move(on_ready));
  }

  std::size_t read(Bytes into) override {
    if (unread_.empty() && into.size() >= direct_bytes) {
      std::size_t total = 0;
      while (total < std::min(into.size(), max_step)) {
        const std::size_t count = decrypt(into.subspan(total));
        if (count == 0) break;
        total += count;
      }
      return total;
    }
    if (unread_.empty()) decrypt_next_record();
    const std::size_t count = std::min(into.size(), unread_.size());
    std::copy_n(unread_.begin(), count, into.begin());
    unread_ = unread_.subspan(count);
    return count;
  }

  ConstBytes peek() override {
    if (!unread_.empty()) return unread_;
    // This makes the TCP link ask its socket again, though it has come back short in this round.
    tcp_->skip(0);
    decrypt_next_record();
    return unread_;
  }
  void skip(std::size_t bytes) override {
    unread_ = unread_.subspan(bytes);
    tcp_->skip(0);
  }

  // Plain bytes count as written only once their records are in the socket. Until then the caller
  // offers them again, unchanged, and keeps asking for room. So nothing is ever left in here that
  // nobody would come back for.
  std::size_t write(std::span<const ConstBytes> parts) override {
    if (encrypted_ahead_ == 0) encrypt_start_of(parts);
    if (encrypted_ahead_ == 0) return 0;
    const ConstBytes rest = std::as_bytes(std::span(records_)).subspan(records_sent_);
    const std::size_t sent = tcp_->write({&rest, 1});
    records_sent_ += sent;
    const std::size_t count =
        sent == rest.size() ? encrypted_ahead_ : std::min(sent, encrypted_ahead_ - 1);
    encrypted_ahead_ -= count;
    return count;
  }

  [[nodiscard]] std::size_t unacknowledged_bytes() const override {
    return tcp_->unacknowledged_bytes();
  }

  [[nodiscard]] std::size_t partial_record_bytes() const override {
    return partial_record_bytes_.load(std::memory_order_relaxed);
  }

  [[nodiscard]] std::size_t chunk_limit() const override { return tcp_->chunk_limit(); }
  void set_patience(Duration patience) override { tcp_->set_patience(patience); }
  [[nodiscard]] std::optional<PathReport> report_on_path() const override {
    return tcp_->report_on_path();
  }

  void trim() override {
    tcp_->trim();
    if (unread_.empty()) discard_pages(*plain_);
    discard_pages(*gathered_);
    if (encrypted_ahead_ == 0) {
      discard_pages(std::as_writable_bytes(std::span(records_.data(), records_.capacity())));
      std::string().swap(records_);
    }
    const std::lock_guard lock(tls_mutex_);
    tls_->trim();
  }

  std::optional<std::string> end_reason() override {
    std::optional<std::string> reason = tcp_->end_reason();
    if (!unread_.empty()) return {};
    const std::lock_guard lock(tls_mutex_);
    if (tls_->failure()) return cat("the encrypted stream broke: ", *tls_->failure());
    return tls_->has_buffered() ? std::nullopt : reason;
  }

  void arm(bool readable, bool writable) override {
    if (readable && has_news()) {
      if (!std::exchange(posted_, true)) loop_->post(on_ready_);
      readable = false;
    }
    tcp_->arm(readable, writable && !write_failed_);
  }

  void park() override { tcp_->park(); }
  void acknowledge() override {
    posted_ = false;
    tcp_->acknowledge();
  }
  void shut_down_writing() override { tcp_->shut_down_writing(); }
  void on_peer_died() override { tcp_->on_peer_died(); }

 private:
  using Record = std::array<std::byte, TlsSession::max_record_bytes>;
  /// Reads of this size go straight to their destination.
  static constexpr std::size_t direct_bytes = 4096;
  /// The records of one write to the socket. More would keep the reader waiting for the first.
  static constexpr std::size_t records_per_write = 8;

  bool has_news() {
    const std::lock_guard lock(tls_mutex_);
    return !unread_.empty() || tls_->has_buffered() || tls_->failure();
  }

  std::size_t decrypt(Bytes into) {
    const std::lock_guard lock(tls_mutex_);
    return decrypt_under_lock(into);
  }

  std::size_t decrypt_under_lock(Bytes into) {
    const std::size_t count = tls_->decrypt(into);
    if (count != 0) partial_record_bytes_.store(0, std::memory_order_relaxed);
    return count;
  }

  /// A thread that spins calls this often, and asking the socket is cheaper than asking OpenSSL.
  void decrypt_next_record() {
    const std::lock_guard lock(tls_mutex_);
    if (!tls_->has_buffered()) {
      has_first_byte_ = tcp_->read({&first_byte_, 1}) != 0;
      if (!has_first_byte_) return;
    }
    unread_ = Bytes(*plain_).first(decrypt_under_lock(*plain_));
  }

  std::size_t take_records(Bytes into) {
    if (!std::exchange(has_first_byte_, false)) return tcp_->read(into);
    into[0] = first_byte_;
    return 1 + (into.size() > 1 ? tcp_->read(into.subspan(1)) : 0);
  }

  void encrypt_start_of(std::span<const ConstBytes> parts) {
    records_.clear();
    records_sent_ = 0;
    ConstBytes part;
    const auto has_more = [&] {
      for (; part.empty() && !parts.empty(); parts = parts.subspan(1)) part = parts.front();
      return !part.empty();
    };
    const auto take = [&](std::size_t most) {
      const ConstBytes taken = part.first(std::min(part.size(), most));
      part = part.subspan(taken.size());
      return taken;
    };
    for (std::size_t i = 0; i < records_per_write && !write_failed_ && has_more(); ++i) {
      ConstBytes record = take(gathered_->size());
      // Short parts share a record, since each costs as much as a few kilobytes.
      if (record.size() < gathered_->size() && has_more()) {
        std::memcpy(gathered_->data(), record.data(), record.size());
        std::size_t size = record.size();
        while (size < gathered_->size() && has_more()) {
          const ConstBytes next = take(gathered_->size() - size);
          std::memcpy(gathered_->data() + size, next.data(), next.size());
          size += next.size();
        }
        record = ConstBytes(*gathered_).first(size);
      }
      const std::lock_guard lock(tls_mutex_);
      tls_->encrypt(record, records_);
      write_failed_ = tls_->failure().has_value();
      encrypted_ahead_ = write_failed_ ? 0 : encrypted_ahead_ + record.size();
    }
  }

  std::unique_ptr<Link> tcp_;
  /// A reader and a writer can be here at once, and OpenSSL takes only one. Each holds this for one
  /// record, and takes no other lock under it.
  std::mutex tls_mutex_;
  std::unique_ptr<TlsSession> tls_;
  ControlLoop* loop_ = nullptr;
  Job on_ready_;
  bool posted_ = false;

  std::unique_ptr<Record> plain_;
  Bytes unread_;
  /// It has been taken from `tcp_` to see whether anything has come, and OpenSSL gets it next.
  std::byte first_byte_{};
  bool has_first_byte_ = false;
  /// Taken from `tcp_` since OpenSSL last gave any plain bytes. It changes under `tls_mutex_`.
  std::atomic<std::size_t> partial_record_bytes_{0};

  std::unique_ptr<Record> gathered_;
  std::string records_;
  std::size_t records_sent_ = 0;
  /// The plain bytes that are in `records_`, and have not been counted as written.
  std::size_t encrypted_ahead_ = 0;
  bool write_failed_ = false;
};

}  // namespace

std::unique_ptr<Link> make_tls_link(std::unique_ptr<Link> tcp, std::unique_ptr<TlsSession> tls) {
  return std::make_unique<TlsLink>(std::move(tcp), std::move(tls));
}

}  // namespace manyworld::detail
