// A place where hosts publish their addresses by world name: a shared file, or torch's store.
//
// A listing is one line: `manyworld ID ADDRESS,ADDRESS NAME`. A file is only ever appended to, and
// the last line for a name counts. So it needs no lock that a frozen process could hold, and
// whatever else it contains is neither lost nor in the way.
#include "link/lookup.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <climits>

#include "core/environment.hpp"
#include "core/text.hpp"
#include "link/torch_store.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view listing_marker = "manyworld";
/// How much of a file's end is read. A host whose line has dropped out of it writes it again.
constexpr off_t tail_bytes = off_t{4} << 20U;
constexpr std::size_t max_addresses = 32;
constexpr Duration store_wait = 500ms;

/// A name as one word of plain text.
std::string escaped(std::string_view name) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  std::string word;
  for (const char c : name) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte > ' ' && byte < 0x7f && c != '%') {
      word += c;
    } else {
      word += {'%', digits[byte >> 4U], digits[byte & 15U]};
    }
  }
  return word;
}

std::string line_of(const Listing& listing, const std::string& world) {
  std::string line = cat(listing_marker, " ", listing.manager);
  for (std::size_t i = 0; i < std::min(listing.addresses.size(), max_addresses); ++i) {
    line += cat(i == 0 ? " " : ",", listing.addresses[i].text());
  }
  return cat(line, " ", world, "\n");
}

std::optional<Listing> parse_line(std::string_view line, const std::string& world) {
  if (!line.ends_with(world)) return {};
  const std::vector<std::string_view> words = split(line, ' ');
  if (words.size() != 4 || words[0] != listing_marker || words[3] != world) return {};
  Listing listing;
  std::from_chars(words[1].data(), words[1].data() + words[1].size(), listing.manager);
  if (listing.manager == 0) return {};
  try {
    for (const std::string_view word : split(words[2], ',')) {
      if (listing.addresses.size() == max_addresses) break;
      listing.addresses.push_back(parse_address(word, "address"));
    }
  } catch (const Exception&) {
    return {};
  }
  return listing;
}

std::optional<Listing> last_listing(std::string_view text, const std::string& world) {
  std::vector<std::string_view> lines = split(text, '\n');
  // What follows the last newline may be half written.
  for (lines.pop_back(); !lines.empty(); lines.pop_back()) {
    if (auto listing = parse_line(trimmed(lines.back()), world)) return listing;
  }
  return {};
}

/// What follows `file://`, as an absolute path. `tmp/shared` is far more often a slip for
/// `/tmp/shared` than a relative path, so a first folder that exists at the root is taken there.
std::string absolute_path(std::string_view path) {
  if (path.starts_with("localhost/")) path.remove_prefix(path.find('/'));
  if (path.starts_with('/')) return std::string(path);
  const std::size_t slash = path.find('/');
  if (slash != std::string_view::npos && !path.starts_with('.') &&
      access(cat("/", path.substr(0, slash + 1)).c_str(), F_OK) == 0) {
    return cat("/", path);
  }
  std::array<char, PATH_MAX> here{};
  require_system(getcwd(here.data(), here.size()) != nullptr, "cannot find the working directory");
  return cat(here.data(), here[1] == '\0' ? "" : "/", path);
}

}  // namespace

Lookup::Lookup(std::string_view text, std::string_view world)
    : given_(unquoted(text)), world_(escaped(world)) {
  const std::size_t colon = given_.find("://");
  const std::string scheme = lowercase(given_.substr(0, colon));
  const std::string rest = colon == std::string::npos ? "" : given_.substr(colon + 3);
  if ((scheme != "file" && scheme != "store") || rest.empty() ||
      rest.find('\0') != std::string::npos) {
    throw_error(Errc::invalid_argument, "lookup ", quoted(given_),
                " is malformed; write file://PATH or store://HOST:PORT/PREFIX");
  }
  if (scheme == "file") {
    path_ = absolute_path(rest);
    // NFS can go on saying for a minute that a file is missing, once it has been.
    static_cast<void>(open_file(O_RDONLY | O_CREAT, "create"));
    return;
  }
  const std::size_t slash = std::min(rest.find('/'), rest.size());
  store_ = parse_address(rest.substr(0, slash), "the store's address");
  if (store_->port.value_or(0) == 0) {
    throw_error(Errc::invalid_argument, "lookup ", quoted(given_), " needs the store's port");
  }
  path_ = rest.substr(slash);
}

std::string Lookup::text() const {
  return printable(store_ ? cat("store://", store_->text(), path_) : "file://" + path_);
}

void Lookup::publish(const Listing& listing, bool again) const {
  const std::string line = line_of(listing, world_);
  if (store_) {
    TorchStore store(*store_);
    if (!again || !store.has(store_key())) store.set(store_key(), line);
    return;
  }

  const Fd file = open_file(O_WRONLY | O_APPEND | O_CREAT, "write");
  const std::string content = read_file();
  if (again && (content.starts_with(line) || content.find('\n' + line) != std::string::npos))
    return;
  const std::string addition = content.empty() || content.ends_with('\n') ? line : '\n' + line;
  const ssize_t written = write(file.get(), addition.data(), addition.size());
  if (written != static_cast<ssize_t>(addition.size())) {
    fail("write", errno_text(written < 0 ? errno : ENOSPC));
  }
}

Resolution Lookup::find() const {
  Resolution result;
  try {
    const std::string text =
        store_ ? TorchStore(*store_).get(store_key(), store_wait).value_or("") : read_file();
    const std::optional<Listing> listing = last_listing(text, world_);
    if (!listing) return {{}, "rank 0 has not published its address there yet"};
    result.manager = listing->manager;
    for (const Address& address : listing->addresses) {
      const Resolution records = resolve(address.host);
      for (const Endpoint& record : records.endpoints) {
        result.endpoints.push_back(record.with_port(address.port.value_or(0)));
      }
      result.failure = result.endpoints.empty() ? records.failure : "";
    }
  } catch (const std::exception& error) {
    result = {{}, error.what()};
  }
  return result;
}

std::string Lookup::store_key() const { return cat(listing_marker, path_, "/", world_); }

Fd Lookup::open_file(int flags, std::string_view verb) const {
  // Not inside Fd::open, which holds forks off, since a network file system can take its time.
  // O_NONBLOCK is for a FIFO, which would wait for its other end.
  const int descriptor = open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
  if (descriptor < 0) fail(verb, errno_text(errno));
  Fd file = Fd::open([&] { return descriptor; });
  struct stat info {};
  if (fstat(descriptor, &info) != 0 || !S_ISREG(info.st_mode)) {
    fail(verb, "it is not a regular file");
  }
  return file;
}

std::string Lookup::read_file() const {
  const Fd file = open_file(O_RDONLY, "read");
  const off_t size = std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0);
  const off_t length = std::min(size, tail_bytes);
  std::string content(static_cast<std::size_t>(length), '\0');
  const ssize_t got = pread(file.get(), content.data(), content.size(), size - length);
  if (got < 0) fail("read", errno_text(errno));
  content.resize(static_cast<std::size_t>(got));
  return content;
}

void Lookup::fail(std::string_view verb, std::string_view reason) const {
  const bool as_given = given_.ends_with("//" + path_);
  throw_error(Errc::invalid_argument, "cannot ", verb, " the file ", quoted(path_),
              as_given ? "" : cat(", which is how ", quoted(given_), " was read"), ": ", reason,
              as_given ? "" : "; an absolute path has three slashes, as in file:///tmp/shared");
}

}  // namespace manyworld::detail
