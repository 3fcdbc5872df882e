// Starts a pool with an HTTP port, to show that serving links with nothing more than its target.
#include <manyworld/serving.hpp>

int main() {
  const manyworld::Pool pool({.address = "127.0.0.1:0", .http = "127.0.0.1:0"});
  return pool.http_address().ends_with(":0") || pool.metrics().empty() ? 1 : 0;
}
