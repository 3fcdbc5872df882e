// Fills, checksums and verifies payloads.
#include "chaos/payload.hpp"

#include <cstring>
#include <span>

namespace manyworld::tools {
namespace {

using Word = std::uint64_t;

struct Metadata {
  Word stream = 0;
  Word sequence = 0;
  Word last = 0;
  Word checksum = 0;
};

/// One-to-one in each argument, so a change to any single word always changes the checksum.
constexpr Word mix(Word state, Word word) {
  const Word product = (state ^ word) * 0x9e3779b97f4a7c15U;
  return product ^ (product >> 29U);
}

Word seed_of(const Metadata& metadata, std::size_t bytes) {
  return mix(mix(mix(mix(1, metadata.stream), metadata.sequence), metadata.last), bytes);
}

void fill(std::span<std::byte> bytes, Word seed) {
  for (; bytes.size() >= sizeof(Word); bytes = bytes.subspan(sizeof(Word))) {
    const Word word = mix(seed, bytes.size());
    std::memcpy(bytes.data(), &word, sizeof word);
  }
  if (!bytes.empty()) std::memcpy(bytes.data(), &seed, bytes.size());
}

Word checksum(std::span<const std::byte> bytes, Word seed) {
  Word sum = seed;
  for (; bytes.size() >= sizeof(Word); bytes = bytes.subspan(sizeof(Word))) {
    Word word = 0;
    std::memcpy(&word, bytes.data(), sizeof word);
    sum = mix(sum, word);
  }
  for (const std::byte byte : bytes) sum = mix(sum, std::to_integer<Word>(byte));
  return sum;
}

}  // namespace

Payload make_payload(const Stamp& stamp, std::size_t bytes) {
  Payload payload{.tensor = Tensor::empty({static_cast<std::int64_t>(bytes)}, uint8),
                  .metadata = std::string(sizeof(Metadata), '\0')};
  Metadata metadata{
      .stream = stamp.stream, .sequence = stamp.sequence, .last = stamp.last ? 1U : 0U};
  const Word seed = seed_of(metadata, bytes);
  fill(payload.tensor.bytes(), seed);
  metadata.checksum = checksum(payload.tensor.bytes(), seed);
  std::memcpy(payload.metadata.data(), &metadata, sizeof metadata);
  return payload;
}

std::optional<Stamp> verify_payload(const Message& message) {
  if (message.tensors.size() != 1 || message.metadata.size() != sizeof(Metadata)) return {};
  const Tensor& tensor = message.tensors.front();
  if (tensor.dtype() != uint8 || tensor.shape().size() != 1) return {};
  Metadata metadata;
  std::memcpy(static_cast<void*>(&metadata), message.metadata.data(), sizeof metadata);
  const Tensor on_cpu = tensor.device() == Device{} ? tensor : tensor.to({});
  if (checksum(on_cpu.bytes(), seed_of(metadata, tensor.nbytes())) != metadata.checksum) return {};
  return Stamp{
      .stream = metadata.stream, .sequence = metadata.sequence, .last = metadata.last != 0};
}

}  // namespace manyworld::tools
