// Runs a replica with a Python handler: a function, a generator function, or one for batches.
#include "handlers.hpp"

#include <exception>

#include "convert.hpp"
#include "request.hpp"
#include "work.hpp"

namespace manyworld::python {
namespace {

bool is_interruption(const nb::python_error& error) {
  return error.matches(PyExc_KeyboardInterrupt) || error.matches(PyExc_SystemExit);
}

/// One run of a replica. Only the thread that runs it uses this.
class HandlerRun {
 public:
  HandlerRun(Replica& replica, nb::handle report) : replica_(replica), report_(share(report)) {}

  /// Calls `run_for(slice)` until it returns false.
  void to_the_end(const std::function<Result<bool>(Duration)>& run_for) {
    try {
      wait_interruptibly([&](Duration slice) { return !run_for(slice).value(); });
    } catch (const nb::python_error&) {
      if (!interruption_) interruption_ = std::current_exception();
      // A signal handler has raised. The last call closes the generators, on this thread.
      const WithoutGil released;
      replica_.close();
      static_cast<void>(run_for(Duration::max()));
    }
    if (interruption_) std::rethrow_exception(interruption_);
  }

  /// Runs the program's code with the GIL. What that raises is logged, and thrown as C++ would.
  template <class F>
  void enter(F&& code) {
    const bool ran = with_gil([&] {
      try {
        if (const std::optional<Error> failure = failure_of(code)) {
          if (failure->code == Errc::unavailable) throw Unhealthy(failure->cause);
          throw std::runtime_error(failure->cause);
        }
      } catch (const nb::python_error& error) {
        if (!is_interruption(error)) throw;
        if (!interruption_) interruption_ = std::current_exception();
      }
    });
    // Ctrl-C or an exit is no fault of the request, which another replica should get.
    if (!ran || interruption_) replica_.close();
  }

  /// With the GIL held: runs `code`, and logs and returns what it raises, except an interruption.
  template <class F>
  std::optional<Error> failure_of(F&& code) const {
    try {
      code();
      return std::nullopt;
    } catch (const nb::python_error& error) {
      if (is_interruption(error)) throw;
      call(report_.get(), error.value());
      return failure_from(error.value());
    }
  }

  /// With the GIL held.
  Message output(nb::handle returned, Importer& importer) {
    Message message = output_from(importer, returned);
    replica_.use_stream(importer.stream());
    return message;
  }
  Message output(nb::handle returned) {
    Importer importer;
    return output(returned, importer);
  }

 private:
  Replica& replica_;
  SharedObject report_;
  std::exception_ptr interruption_;
};

/// A generator, or another iterator, that a handler has returned. Destroying this closes it.
class OpenIterator {
 public:
  OpenIterator(std::shared_ptr<HandlerRun> run, nb::handle iterator)
      : run_(std::move(run)), iterator_(share(iterator)) {}
  OpenIterator(const OpenIterator&) = delete;
  OpenIterator& operator=(const OpenIterator&) = delete;

  ~OpenIterator() {
    try {
      run_->enter([&] {
        const SharedObject iterator = std::move(iterator_);
        if (nb::hasattr(iterator.get(), "close")) call(nb::getattr(iterator.get(), "close"));
      });
    } catch (const std::exception&) {
      // It has been logged, and the request has ended already.
    }
  }

  std::optional<Message> next() {
    std::optional<Message> output;
    run_->enter([&] {
      const nb::object yielded = advance();
      if (yielded.is_valid()) output = run_->output(yielded);
    });
    return output;
  }

 private:
  /// Null after the last.
  [[nodiscard]] nb::object advance() const {
    try {
      return call(nb::getattr(iterator_.get(), "__next__"));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_StopIteration)) throw;
      if (error.value().attr("value").is_none()) return {};
    }
    raise(PyExc_TypeError, "the generator returned a value, which nobody would get; yield it");
  }

  std::shared_ptr<HandlerRun> run_;
  SharedObject iterator_;
};

/// Requests that have been replaced, as by their outputs, or taken out, do not count.
bool is_reordered(const nb::tuple& before, nb::handle list) {
  const nb::tuple after(list);
  if (after.size() != before.size()) return false;
  for (std::size_t i = 0; i < after.size(); ++i) {
    const nb::handle item = after[i];
    if (item.is(before[i])) continue;
    for (const nb::handle request : before) {
      if (request.is(item)) return true;
    }
  }
  return false;
}

std::vector<Result<Message>> results_from(HandlerRun& run, nb::handle outputs) {
  if (!PyList_Check(outputs.ptr()) && !PyTuple_Check(outputs.ptr())) {
    wrong_type("a batch handler's result", "a list with an output for each request", outputs);
  }
  std::vector<Result<Message>> results;
  Importer importer;
  for (const nb::handle each : nb::tuple(outputs)) {
    Message output;
    const std::optional<Error> failure =
        PyExceptionInstance_Check(each.ptr())
            ? failure_from(each)
            : run.failure_of([&] { output = run.output(each, importer); });
    results.push_back(failure ? Result<Message>(*failure) : Result<Message>(std::move(output)));
  }
  return results;
}

}  // namespace

void run_handler(Replica& replica, nb::handle handler, nb::handle report,
                 const HandlerOptions& options) {
  const auto run = std::make_shared<HandlerRun>(replica, report);
  const GeneratorHandler answer = [&](Request request) {
    Message output;
    std::shared_ptr<OpenIterator> iterator;
    run->enter([&] {
      const nb::object returned = call(handler, to_python(std::move(request)));
      if (PyIter_Check(returned.ptr()) != 0) {
        iterator = std::make_shared<OpenIterator>(run, returned);
      } else {
        output = run->output(returned);
      }
    });
    if (!iterator) return Generator::single(std::move(output));
    return Generator([iterator] { return iterator->next(); });
  };
  run->to_the_end([&](Duration slice) { return replica.run_for(answer, slice, options); });
}

void run_batch_handler(Replica& replica, nb::handle handler, nb::handle report,
                       const BatchOptions& options) {
  HandlerRun run(replica, report);
  const BatchHandler answer = [&](std::vector<Request> requests) {
    std::vector<Result<Message>> results;
    run.enter([&] {
      const nb::object batch = to_python(std::move(requests));
      const nb::tuple as_given(batch);
      const nb::object outputs = call(handler, batch);
      // Nobody can tell whether its outputs follow the old order or the new.
      if (is_reordered(as_given, batch)) {
        raise(PyExc_ValueError,
              "the batch handler has reordered its list of requests; sort a copy, and return the "
              "outputs in the order that it was given");
      }
      results = results_from(run, outputs);
    });
    return results;
  };
  run.to_the_end([&](Duration slice) { return replica.run_batches_for(answer, slice, options); });
}

Error failure_from(nb::handle exception) {
  const nb::object cause = call(from_package("serving._handlers", "telling_part"), exception);
  const bool unhealthy = nb::isinstance(cause, from_package("serving._handlers", "Unhealthy"));
  return {.code = unhealthy ? Errc::unavailable : Errc::handler_failed, .cause = describe(cause)};
}

}  // namespace manyworld::python
