// Counts of the bytes that operators move.
#pragma once

#include <set>

#include "host.h"

static auto& moved = *new std::map<std::string, int64_t>;

// An operator reads each argument once and writes each result once. A gather reads no more than it writes.
static void count_bytes(const c10::FunctionSchema& schema, const Stack& args, const Stack& results) {
  auto bytes = [](const IValue& value) {
    int64_t total = 0;
    mapped(value, [&](const Tensor& t) {
      int64_t n = t.is_cuda() * t.element_size();
      for (int d = 0; d < t.dim(); d++) n *= t.stride(d) ? t.size(d) : t.size(d) > 0;
      total += n;
      return t;
    });
    return total;
  };
  static const std::set<std::string> overwrites = {"copy_",    "fill_",      "zero_",  "normal_",
                                                   "uniform_", "bernoulli_", "random_"};
  static const std::set<std::string> gathers = {"index", "index_select", "gather", "nll_loss_forward",
                                                "nll_loss_backward"};
  auto name = schema.name().substr(6);
  int64_t total = 0;
  for (auto& value : results) total += bytes(value);
  for (size_t i = 0, written = total; i < args.size(); i++) {
    const auto& argument = schema.arguments()[i];
    if (argument.is_out() || (!i && overwrites.count(name))) continue;
    if (gathers.count(name) && argument.name() == "self")
      total += name == "nll_loss_backward" ? 0 : std::min<int64_t>(written, bytes(args[i]));
    else
      total += bytes(args[i]) * (results.empty() && argument.alias_info() ? 2 : 1);
  }
  std::lock_guard guard(memory_lock);
  moved[name] += total;
}
