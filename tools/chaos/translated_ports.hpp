// TranslatedPorts: gives members on one machine the encrypted link, with nothing on the data path.
#pragma once

namespace manyworld::tools {

/// While one exists, `getpeername` in this process reports another port, as behind a NAT. The two
/// ends of a connection then disagree about it, so they do not trust it and they encrypt.
class TranslatedPorts {
 public:
  TranslatedPorts();
  TranslatedPorts(const TranslatedPorts&) = delete;
  TranslatedPorts& operator=(const TranslatedPorts&) = delete;
  ~TranslatedPorts();
};

}  // namespace manyworld::tools
