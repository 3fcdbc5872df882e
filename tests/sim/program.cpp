// The programs in the simulated processes, which send, receive and change their minds at random.
#include "program.hpp"

namespace manyworld::detail::sim {
namespace {

Tag random_tag(Scene& scene) { return static_cast<Tag>(scene.stage.random.below(scene.plan.tags)); }

/// One of the last few, or null.
template <class T>
T* recent(Random& random, std::deque<T>& all) {
  const auto age = static_cast<std::size_t>(random.between(1, 4));
  return age <= all.size() ? &all[all.size() - age] : nullptr;
}

// All calls are alike, so that no mismatch hides a sum across steps.
Call& prepare_call(Node& node) {
  Scene& scene = node.scene();
  Call& call = scene.calls.emplace_back();
  call.id = static_cast<int>(scene.calls.size());
  call.node = &node;
  const Call* before = node.collectives().latest();
  call.regroup = before != nullptr && before->stage == Call::Stage::failed;
  call.signature.kind = CollectiveKind::all_to_all;
  call.ways.inlined = !scene.stage.random.one_in(6);
  call.ways.nccl = !scene.stage.random.one_in(6);
  call.shares.fill({std::as_bytes(std::span(&call.id, 1)), 1, 1});
  return call;
}

void make_call(Call& call, std::string_view remark) {
  call.node->log("calls c", call.id, call.regroup ? ", a regroup" : ", a collective", remark);
  call.node->collectives().post(call);
}

void give_up(Node& node, Errc why) {
  node.log("FAULT: ", why == Errc::timeout ? "a call times out" : "cancels its calls");
  node.scene().stage.count(Seen::cancelled_collective);
  node.collectives().give_up(why);
}

void act_in_collectives(Node& node) {
  Scene& scene = node.scene();
  Random& random = scene.stage.random;
  const std::size_t unfinished = node.collectives().unfinished();
  if (unfinished != 0 && random.one_in(12)) return give_up(node, Errc::cancelled);
  if (unfinished >= static_cast<std::size_t>(random.among({1, 1, 1, 3}))) return;

  Call& call = prepare_call(node);
  if (scene.plan.hasty && random.one_in(2)) {
    scene.stage.after(random.spread(20us, 4ms), &node, [&call] {
      if (!call.ended() && !call.node->scene().faults_are_over) give_up(*call.node, Errc::timeout);
    });
  }
  call.regroup = call.regroup ? !random.one_in(8) : random.one_in(40);
  if (call.regroup || !random.one_in(40)) return make_call(call, "");
  scene.stage.count(Seen::mismatch);
  if (random.one_in(2)) {
    call.signature.dtype.bits = 16;
    return make_call(call, " of another dtype");
  }
  ++call.shares[(node.rank() + random.between(1, scene.plan.size - 1)) % scene.plan.size].sends;
  make_call(call, " with one size wrong");
}

}  // namespace

void send(Node& node, int to_rank) {
  Scene& scene = node.scene();
  Random& random = scene.stage.random;
  Letter& letter = scene.letters.emplace_back();
  letter.id = static_cast<int>(scene.letters.size());
  letter.tag = random_tag(scene);
  letter.chunks = random.among({0, 0, 0, 1, 2, 3});
  letter.cost = message_overhead;
  if (letter.chunks == 0) letter.cost += random.among<std::size_t>({0, 100, 700, 3000});
  // As a GPU tensor is, until its stream has reached it.
  letter.held = random.one_in(6);
  node.log("sends m", letter.id, " to rank ", to_rank, ": tag ", letter.tag, ", cost ", letter.cost,
           letter.chunks == 0 ? "" : ", offered", letter.held ? ", held" : "");
  node.slot(to_rank).post(letter);
  if (!letter.held) return;
  scene.stage.after(random.spread(20us, Plan::max_hold_time), &node, [&node, &letter] {
    letter.sender->unhold(letter);
    node.slot(letter.sender->rank()).settle();
  });
}

void receive(Node& node, int from_rank, std::optional<Tag> tag) {
  Request& request = node.scene().requests.emplace_back();
  request.id = static_cast<int>(node.scene().requests.size());
  request.tag = tag;
  node.log("posts receive q", request.id, " from rank ", from_rank, ": tag ", tag);
  node.slot(from_rank).post(request);
}

void act_as_sender(Node& node, int to_rank) {
  Random& random = node.scene().stage.random;
  if (!random.one_in(6)) return send(node, to_rank);
  Letter* letter = recent(random, node.scene().letters);
  if (letter == nullptr || &letter->sender->node() != &node) return;
  letter->sender->cancel(*letter);
  node.slot(letter->sender->rank()).settle();
}

void act_as_receiver(Node& node, int from_rank) {
  Scene& scene = node.scene();
  Random& random = scene.stage.random;
  const int choice = random.below(24);
  if (choice < 4) return receive(node, from_rank, any_tag);
  if (choice < 8 && scene.plan.fetches_ahead) return node.slot(from_rank).serve_inbox();
  if (choice < 17) return receive(node, from_rank, random_tag(scene));
  if (choice < 18) return node.slot(from_rank).discard(random_tag(scene));

  Request* request = recent(random, scene.requests);
  if (request == nullptr || &request->session->node() != &node) return;
  if (choice < 20) {
    request->session->cancel(*request);
  } else {
    request->session->drop(*request);
  }
  node.slot(request->session->rank()).settle();
}

void call_next(Node& node, bool last) {
  Call& call = prepare_call(node);
  call.last = last;
  make_call(call, "");
}

void act_in_collectives_soon(Node& node) {
  Stage& stage = node.scene().stage;
  stage.after(stage.random.spread(5us, 2ms), &node, [&node] {
    if (!node.scene().faults_are_over) act_in_collectives(node);
  });
}

void on_call_ended(const Call& call) {
  Node& node = *call.node;
  if (call.last) {
    node.scene().stage.after({}, &node, [&node] {
      node.log("leaves");
      node.exit(Node::Exit::leave);
    });
  } else if (node.scene().plan.eager && (call.regroup || call.stage == Call::Stage::failed)) {
    act_in_collectives_soon(node);
  }
}

}  // namespace manyworld::detail::sim
