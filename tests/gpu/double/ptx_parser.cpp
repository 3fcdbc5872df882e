// Turns the text of a PTX kernel into instructions.
#include <algorithm>
#include <cctype>
#include <map>
#include <string_view>

#include "control.hpp"
#include "ptx.hpp"

namespace gpu_double {
namespace {

using Words = std::vector<std::string>;

Words split(const std::string& text, std::string_view separators) {
  Words words;
  for (std::size_t at = 0; (at = text.find_first_not_of(separators, at)) != std::string::npos;) {
    words.push_back(text.substr(at, text.find_first_of(separators, at) - at));
    at += words.back().size();
  }
  return words;
}

std::string without_comments(const std::string& text) {
  std::string rest;
  for (const std::string& line : split(text, "\n")) rest += line.substr(0, line.find("//")) + ' ';
  return rest;
}

/// The size of a type such as "u32".
std::size_t bytes_of(const std::string& type) {
  for (const std::size_t bytes : {1U, 2U, 4U, 8U}) {
    if (type == "u" + std::to_string(8 * bytes)) return bytes;
  }
  violation("the PTX type " + type + " is not modelled");
}

class Parser {
 public:
  PtxKernel parse(const std::string& parameters, const std::string& body) {
    for (const char* name : {"1", "%tid.x", "%ntid.x", "%ctaid.x"}) register_of(name);
    for (const std::string& parameter : split(parameters, ",")) {
      const Words words = split(parameter, " \t");
      kernel_.parameter_bytes.push_back(bytes_of(words.at(1).substr(1)));
      register_of(words.at(2));
    }
    for (const std::string& statement : split(body, ";")) add_statement(statement);
    kernel_.code.emplace_back();
    return std::move(kernel_);
  }

 private:
  using Op = Instruction::Op;

  std::size_t register_of(const std::string& name) {
    const auto [entry, added] = numbers_.emplace(name, kernel_.registers.size());
    // A register that nothing has written holds rubbish.
    if (added) {
      kernel_.registers.push_back(std::isdigit(name[0]) != 0 ? std::stoull(name, nullptr, 0)
                                                             : 0xcdcdcdcdcdcdcdcd);
    }
    return entry->second;
  }

  void add_statement(std::string statement) {
    // Every address gets an offset, so that each instruction has one number of operands.
    const std::size_t bracket = statement.find(']');
    if (bracket != std::string::npos && statement.find('+') == std::string::npos) {
      statement.insert(bracket, "+0");
    }
    Words words = split(statement, " \t,{}[]+");
    for (; !words.empty() && words[0].ends_with(':'); words.erase(words.begin())) {
      const std::size_t label = register_of(words[0].substr(0, words[0].size() - 1));
      kernel_.registers[label] = kernel_.code.size();
    }
    if (words.empty() || words[0] == ".reg") return;

    Instruction instruction;
    if (words[0].starts_with('@')) {
      instruction.negated = words[0].starts_with("@!");
      instruction.guard = register_of(words[0].substr(instruction.negated ? 2 : 1));
      words.erase(words.begin());
    }
    decode(words.at(0), instruction);
    for (std::size_t i = 1; i < words.size(); ++i) {
      instruction.operands.at(i - 1) = register_of(words[i]);
    }
    kernel_.code.push_back(instruction);
  }

  static void decode(const std::string& opcode, Instruction& instruction) {
    struct Form {
      std::string_view name;
      Op op;
      std::size_t elements = 1;
    };
    static constexpr auto forms = std::to_array<Form>({
        {"mov", Op::move},
        {"ld.param", Op::move},
        {"cvt.u64", Op::move},
        {"add", Op::add},
        {"mad.lo", Op::multiply_add},
        {"mad.wide", Op::multiply_add},
        {"div", Op::divide},
        {"rem", Op::remainder},
        {"setp.eq", Op::equal},
        {"setp.ge", Op::at_least},
        {"bra", Op::branch},
        {"ret", Op::leave},
        {"ld.global", Op::load},
        {"ld.global.v2", Op::load, 2},
        {"ld.global.nc.v2", Op::load, 2},
        {"ld.global.nc.v4", Op::load, 4},
        {"st.global", Op::store},
        {"st.global.v2", Op::store, 2},
    });
    const std::size_t dot = opcode.rfind('.');
    const std::string name = opcode.substr(0, dot);
    const auto* form = std::ranges::find(forms, name, &Form::name);
    if (form == forms.end()) violation("the PTX instruction " + opcode + " is not modelled");
    instruction.op = form->op;
    instruction.elements = form->elements;
    if (dot == std::string::npos) return;
    instruction.bytes = bytes_of(opcode.substr(dot + 1)) * (name == "mad.wide" ? 2 : 1);
  }

  PtxKernel kernel_;
  std::map<std::string, std::size_t> numbers_;
};

}  // namespace

std::optional<PtxKernel> parse_kernel(const std::string& text, const std::string& name) {
  const std::string code = without_comments(text);
  const std::size_t entry = code.find(".entry " + name + "(");
  if (entry == std::string::npos) return std::nullopt;
  const std::size_t parameters = code.find('(', entry) + 1;
  const std::size_t body = code.find('{', entry) + 1;
  const std::size_t end = code.rfind('}', code.find(".entry ", body));
  return Parser().parse(code.substr(parameters, code.find(')', entry) - parameters),
                        code.substr(body, end - body));
}

}  // namespace gpu_double
