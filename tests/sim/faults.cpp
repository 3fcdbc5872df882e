// The faults of a schedule, and the supervisor that starts processes.
#include "faults.hpp"

namespace manyworld::detail::sim {

Faults::Faults(Scene& scene)
    : scene_(scene),
      stage_(scene.stage),
      random_(stage_.random),
      mixed_timeouts_(random_.one_in(8)),
      longest_timeout_(scene.plan.timeout) {
  for (const Strike kind :
       {&Faults::crash, &Faults::cut_power, &Faults::leave, &Faults::pause, &Faults::pause_all,
        &Faults::partition, &Faults::partition, &Faults::half_open, &Faults::reset, &Faults::reset,
        &Faults::start_rival, &Faults::evict}) {
    if (random_.one_in(2)) kinds_.push_back(kind);
  }
  for (int rank = 0; rank < scene.plan.size; ++rank) {
    stage_.after(random_.spread(10us, 20ms), nullptr, [this, rank] { fill_vacancy(rank); });
  }
}

Node* Faults::running_in(int rank) {
  Node* chosen = nullptr;
  int candidates = 0;
  for (Node* node : scene_.nodes) {
    if (node->rank() == rank && node->running() && random_.one_in(++candidates)) chosen = node;
  }
  return chosen;
}

void Faults::start(int rank, int machine) {
  // A successor often gets its predecessor's port, and the host always does.
  const bool same_port = rank == 0 || (random_.one_in(2) && scene_.listener_on(rank) == nullptr);
  const int port = same_port ? rank : ++last_port_;
  const Duration timeout = scene_.plan.timeout * (mixed_timeouts_ && random_.one_in(3) ? 5 : 1);
  longest_timeout_ = std::max(longest_timeout_, timeout);
  const std::uint64_t incarnation =
      static_cast<std::uint64_t>(rank) * Run::per_rank + ++runs_[rank];
  scene_.nodes.push_back(
      &nodes_.emplace_back(scene_, Node::Birth{rank, incarnation, machine, port, timeout}));
}

void Faults::fill_vacancy(int rank) {
  const auto claims_it = [&](const Node* node) { return node->rank() == rank && !node->ended; };
  if (retired_ || std::ranges::any_of(scene_.nodes, claims_it)) return;
  stage_.count(Seen::restart, runs_[rank] != 0);
  start(rank, rank);
}

void Faults::fill_vacancies() {
  for (int rank = 0; rank < scene_.plan.size; ++rank) fill_vacancy(rank);
}

void Faults::strike() {
  Node* victim = running_in(random_.below(scene_.plan.size));
  if (victim == nullptr) return fill_vacancies();
  if (kinds_.empty()) return;
  (this->*kinds_[random_.below(static_cast<int>(kinds_.size()))])(*victim);
}

void Faults::stop() {
  scene_.faults_are_over = true;
  for (Node* node : scene_.nodes) node->wake();
  for (int from = 0; from < max_machines; ++from) {
    for (int to = 0; to < max_machines; ++to) scene_.network.heal(from, to);
  }
}

Duration Faults::random_length() {
  const Duration timeout = scene_.plan.timeout;
  return random_.spread(random_.one_in(3) ? 100us : timeout / 2, 3 * timeout);
}

void Faults::crash(Node& node) {
  node.log("FAULT: crashes");
  stage_.count(Seen::crash);
  end(node, random_.one_in(2) ? Node::Exit::crash : Node::Exit::crash_with_reset);
}

void Faults::cut_power(Node& node) {
  node.log("FAULT: loses power, and nobody is told");
  stage_.count(Seen::power_cut);
  end(node, Node::Exit::power_cut);
}

void Faults::leave(Node& node) {
  node.log("FAULT: leaves");
  stage_.count(Seen::leave);
  end(node, Node::Exit::leave);
}

void Faults::end(Node& node, Node::Exit how) {
  stage_.count(Seen::host_lost, node.rank() == 0 && how != Node::Exit::leave);
  node.exit(how);
  stage_.after(random_.spread(10us, 2 * scene_.plan.timeout), nullptr,
               [this, rank = node.rank()] { fill_vacancy(rank); });
}

void Faults::pause(Node& node) {
  node.log("FAULT: is paused");
  stage_.count(Seen::pause);
  node.pause();
  stage_.after(random_length(), nullptr, [&node] { node.wake(); });
}

void Faults::pause_all(Node& /*node*/) {
  stage_.log({}, "FAULT: every process is paused");
  stage_.count(Seen::pause_of_all);
  const Duration length = random_length();
  for (Node* node : scene_.nodes) {
    if (!node->running()) continue;
    node->pause();
    stage_.after(length + random_.spread(1us, 10ms), nullptr, [node] { node->wake(); });
  }
}

void Faults::partition(Node& node) {
  const bool from_all = random_.one_in(3);
  const int chosen = (node.rank() + random_.between(1, scene_.plan.size - 1)) % scene_.plan.size;
  const bool outwards = !random_.one_in(3);
  const bool inwards = !outwards || random_.one_in(2);
  stage_.count(outwards && inwards ? Seen::partition : Seen::one_way_partition);
  const Duration length = random_length();
  const auto cut = [&](int from, int to) {
    stage_.log({}, "FAULT: nothing gets from machine ", from, " to ", to, " for ", length);
    scene_.network.cut(from, to);
    stage_.after(length, nullptr, [this, from, to] { scene_.network.heal(from, to); });
  };
  for (int other = 0; other < scene_.plan.size; ++other) {
    if (other == node.rank() || (!from_all && other != chosen)) continue;
    if (outwards) cut(node.machine(), other);
    if (inwards) cut(other, node.machine());
  }
}

Socket* Faults::socket_of(const Node& node) {
  std::vector<Socket*> open;
  for (Socket& socket : scene_.network.sockets()) {
    if (socket.owner == &node && !socket.closed && socket.far != nullptr) open.push_back(&socket);
  }
  return random_.among(open);
}

// The pair is back within a few round trips, which races with all that the loss sets off.
void Faults::reset(Node& node) {
  Socket* socket = socket_of(node);
  if (socket == nullptr) return;
  node.log("FAULT: its connection with ", socket->far->owner->run(), " is reset");
  stage_.count(Seen::reset);
  scene_.network.reset(*socket);
  scene_.network.reset(*socket->far);
}

// As when a NAT forgets the connection: one end may get a reset, and the other never hears again.
void Faults::half_open(Node& node) {
  Socket* socket = socket_of(node);
  if (socket == nullptr) return;
  node.log("FAULT: its connection with ", socket->far->owner->run(), " goes half open");
  stage_.count(Seen::half_open_link);
  socket->far->dead = true;
  if (random_.one_in(2)) {
    socket->dead = true;
  } else {
    scene_.network.reset(*socket);
  }
}

void Faults::start_rival(Node& /*node*/) {
  const int rank = random_.between(1, scene_.plan.size - 1);
  stage_.log({}, "FAULT: a second process claims rank ", rank);
  stage_.count(Seen::rival);
  start(rank, max_ranks + rank);
}

void Faults::evict(Node& node) {
  const int rank = random_.below(scene_.plan.size);
  if (node.slot(rank).live() == nullptr) return;
  node.log("FAULT: evicts rank ", rank);
  stage_.count(Seen::eviction);
  node.evict(rank);
}

}  // namespace manyworld::detail::sim
