// The encrypted link: TLS records over a TCP link.
#pragma once

#include <memory>

#include "link/link.hpp"
#include "link/tls.hpp"

namespace manyworld::detail {

/// `tls` is established, and `tcp` has not been started.
std::unique_ptr<Link> make_tls_link(std::unique_ptr<Link> tcp, std::unique_ptr<TlsSession> tls);

}  // namespace manyworld::detail
