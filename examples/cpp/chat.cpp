// Answers a question with the model that examples/export_chat.py writes. It links only the runtime.
//
//     chat chat.fusile "Why is the sky blue?" [MOST_TOKENS]

#include <fusile/model.h>

#include <chrono>
#include <iostream>

#include "tokenizer.h"

namespace {

/// In the form that the model was tuned on.
std::vector<int64_t> prompt_for(const std::string& question, const Tokenizer& tokenizer) {
  std::vector<int64_t> tokens{tokenizer.token_of("<|im_start|>")};
  tokenizer.encode("user\n" + question, tokens);
  tokens.insert(tokens.end(), {tokenizer.token_of("<|im_end|>"), tokenizer.token_of("\n"), tokens[0]});
  tokenizer.encode("assistant\n", tokens);
  return tokens;
}

void answer(const std::string& path, const std::string& question, int most) {
  const fusile::Model model(path);
  const std::vector<fusile::Array> vocabulary = model.run("vocabulary", {});
  const Tokenizer tokenizer(static_cast<const char*>(vocabulary[0].data),
                            static_cast<const int64_t*>(vocabulary[1].data), vocabulary[1].sizes[0]);

  std::vector<int64_t> prompt = prompt_for(question, tokenizer);
  const fusile::Array tokens{fusile::DType::Int64, {std::ssize(prompt)}, prompt.data()};
  std::vector<fusile::Array> next = model.run("prefill", {tokens});

  const auto start = std::chrono::steady_clock::now();
  int count = 0;
  for (; count < most; ++count) {
    const int64_t token = *static_cast<const int64_t*>(next[0].data);
    if (token == tokenizer.token_of("<|im_end|>")) break;
    std::cout << tokenizer.text_of(token) << std::flush;
    next = model.run("decode", next);
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  std::cout << '\n';
  std::cerr << count << " tokens, at " << count / elapsed.count() << " a second\n";
}

}  // namespace

int main(int count, char** words) try {
  if (count != 3 && count != 4) throw std::invalid_argument("usage: chat MODEL QUESTION [MOST_TOKENS]");
  answer(words[1], words[2], count == 4 ? std::stoi(words[3]) : 256);
} catch (const std::exception& error) {
  std::cerr << "chat: " << error.what() << '\n';
  return 1;
}
