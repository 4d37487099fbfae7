#include "cli/cli.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <fstream>
#include <iostream>

#include "cli/doctor.h"
#include "cli/model_trial.h"
#include "cli/trial.h"
#include "export.h"
#include "graph/text/text_form.h"
#include "support/cache.h"
#include "support/error.h"

namespace fusile::cli {
namespace {

constexpr std::string_view kUsage = R"(usage: fusile COMMAND [FILE] [OPTION...]

For a FILE that holds a graph in the text form, or - for standard input:
  print      check the graph, and print it in its usual spelling
  compile    compile it, and list its steps
  run        run it on made-up inputs, and summarise its outputs
  time       time it on made-up inputs

  --device cpu|cuda:N    for all its values, in place of the devices that it names
  --size sN=VALUE        in place of the example of a symbolic size
  --threads N            run and time: on the CPU; by default, one for each core
  --code                 compile: also print each kernel's LLVM IR or CUDA C++

For a FILE that holds an exported model:
  print      list its programs, with their inputs and outputs
  run        run it, and summarise its outputs
  time       time it

  INPUT.npy...           the inputs, in order or as NAME=INPUT.npy; by default, made-up ones
  --program NAME         if it has several
  --output FOLDER        run: write each output there, as NAME.npy
  --target NAME          in place of the best kernels for this processor
  --threads N            on the CPU; by default, one for each core
  --device cuda:N        for a model that was exported for a GPU; by default, cuda:0
  --cuda-graphs          on a GPU, replay calls as CUDA graphs

And without one:
  doctor         show what was found on this machine
  cache [size]   show where the cache is, and how full
  cache clear    empty it
  --version, --help
)";

struct WrongUse : Error {
  using Error::Error;
};

struct Request {
  std::string file;
  std::optional<Device> device;
  std::map<int, int64_t> sizes;
  int threads = 0;
  bool shows_code = false;
  bool cuda_graphs = false;
  std::vector<std::string> inputs;
  std::string program;
  std::string output;
  std::string target;
};

template <class Number>
Number number_after(std::string_view prefix, std::string_view word, std::string_view message) {
  Number value = 0;
  const auto [end, failure] = std::from_chars(word.begin() + std::min(prefix.size(), word.size()), word.end(), value);
  if (!word.starts_with(prefix) || failure != std::errc() || end != word.end()) throw WrongUse(std::string(message));
  return value;
}

Request parse(std::span<const std::string> words) {
  Request request;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const auto value = [&] {
      return ++i < words.size() ? std::string_view(words[i]) : throw WrongUse(word + " needs a value");
    };
    if (word == "--code") {
      request.shows_code = true;
    } else if (word == "--cuda-graphs") {
      request.cuda_graphs = true;
    } else if (word == "--threads") {
      const std::string_view count = value();
      request.threads = number_after<uint16_t>("", count, text("--threads takes a number, not '", count, "'"));
    } else if (word == "--device") {
      const std::string_view name = value();
      const std::string message = text("--device takes cpu or cuda:N, not '", name, "'");
      request.device = name == "cpu" ? Device{}
                                     : Device{Device::Kind::Cuda,
                                              name == "cuda" ? 0 : number_after<uint8_t>("cuda:", name, message)};
    } else if (word == "--size") {
      const std::string_view setting = value();
      const size_t sign = std::min(setting.find('='), setting.size());
      const std::string message = text("--size takes sN=VALUE, not '", setting, "'");
      request.sizes[number_after<int>("s", setting.substr(0, sign), message)] =
          number_after<int64_t>("=", setting.substr(sign), message);
    } else if (word == "--program" || word == "--output" || word == "--target") {
      (word == "--program" ? request.program : word == "--output" ? request.output : request.target) = value();
    } else if (word.starts_with("--") || (!request.file.empty() && !is_model(request.file))) {
      throw WrongUse(text("unexpected '", word, "'"));
    } else {
      (request.file.empty() ? request.file : request.inputs.emplace_back()) = word;
    }
  }
  if (request.file.empty()) throw WrongUse("which file?");
  if (is_model(request.file) && (!request.sizes.empty() || request.shows_code))
    throw WrongUse("--size and --code are for a graph, and not for a model");
  if (!is_model(request.file) && (request.cuda_graphs || !(request.program + request.output + request.target).empty()))
    throw WrongUse("--program, --output, --target and --cuda-graphs are for a model, and not for a graph");
  return request;
}

Graph load(const Request& request) {
  std::ifstream file(request.file == "-" ? "/dev/stdin" : request.file, std::ios::binary);
  // One byte more than the limit is enough to refuse a file of any size.
  std::string source(file ? kMaxTextBytes + 1 : 0, '\0');
  file.read(source.data(), std::ssize(source));
  if (!file.is_open() || file.bad())
    throw Error(text("cannot read ", request.file, ": ", std::generic_category().message(errno)));
  source.resize(file.gcount());
  Graph graph = read_graph(source, request.file, request.sizes);
  for (const auto& [id, value] : request.sizes) {
    if (!sizes_in(graph).contains(id)) throw Error(text("the graph has no size s", id));
  }
  return request.device ? moved_to(std::move(graph), *request.device) : graph;
}

void list_steps(const Request& request) {
  Graph graph = load(request);
  const auto start = std::chrono::steady_clock::now();
  const Standalone compiled(std::move(graph));
  const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start;
  for (const CompiledProgram::Step& step : compiled.program().report) {
    std::cout << (step.image != nullptr ? to_text(step.image->schedule) : "call") << ": " << join(step.ops) << '\n';
    if (request.shows_code && step.image != nullptr) std::cout << step.image->source << '\n';
  }
  std::cout << "compiled in " << static_cast<int64_t>(elapsed.count()) << " ms\n";
}

void manage_cache(std::span<const std::string> words) {
  const std::string action = words.empty() ? "size" : words[0];
  if (words.size() > 1 || (action != "size" && action != "clear")) throw WrongUse("cache takes size or clear");
  const Cache cache = Cache::from_environment();
  if (action == "clear" && cache.shrink_to(0) > 0)
    throw Error(text("cannot remove all that is in ", cache.folder().string()));
  std::cout << describe(cache) << '\n';
}

std::string use_model(const std::string& command, const Request& request) {
  if (command == "compile") throw WrongUse("a model is compiled already");
  if (command != "run" && !request.output.empty()) throw WrongUse("only run takes --output");
  if (command == "print") return describe_model(request.file);
  const GpuOptions gpu{request.device.value_or(Device()).index, request.cuda_graphs};
  const auto package = std::make_shared<const model::Package>(request.file, request.target, gpu, compile_exported);
  require(request.device.value_or(package->device()) == package->device(), "the model was exported for ",
          package->gpu() != nullptr ? "a GPU" : "the CPU", ", and runs on no other kind of device");
  ModelTrial trial(package, request.program, request.inputs, request.threads);
  return command == "run" ? trial.run(request.output) : trial.time();
}

void use_file(const std::string& command, const Request& request) {
  if (is_model(request.file)) {
    std::cout << use_model(command, request);
  } else if (command == "compile") {
    list_steps(request);
  } else if (command == "print") {
    std::cout << write_graph(load(request));
  } else {
    const Standalone compiled(load(request));
    Trial trial(compiled, request.threads);
    std::cout << (command == "run" ? trial.summarise() : trial.time());
  }
}

void dispatch(const std::string& command, std::span<const std::string> words, const std::string& pytorch) {
  if (command == "cache") return manage_cache(words);
  if (command == "print" || command == "compile" || command == "run" || command == "time") {
    use_file(command, parse(words));
  } else if (command == "doctor" && words.empty()) {
    std::cout << diagnose(pytorch);
  } else if (command == "--version") {
    std::cout << "fusile " FUSILE_VERSION "\n";
  } else {
    throw WrongUse(command == "doctor" ? "doctor takes no arguments" : text("there is no command '", command, "'"));
  }
}

}  // namespace

int main(const std::vector<std::string>& words, const std::string& pytorch) {
  try {
    if (words.empty()) throw WrongUse("which command?");
    if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
      std::cout << kUsage;
    } else {
      dispatch(words[0], std::span(words).subspan(1), pytorch);
    }
    if (!std::cout.flush()) throw Error("cannot write the output");
    return 0;
  } catch (const WrongUse& error) {
    std::cerr << "fusile: " << error.what() << "\n\n" << kUsage;
    return 2;
  } catch (const std::bad_alloc&) {
    std::cerr << "fusile: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "fusile: " << error.what() << '\n';
  }
  return 1;
}

}  // namespace fusile::cli
